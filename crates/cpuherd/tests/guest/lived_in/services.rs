//! Starts the other software of a host, for as long as one test lasts.

use std::process::Command;

use crate::lab::Lab;
use crate::shell::{Done, finish, sh, try_sh, wait_until, write};

pub const IMAGE: &str = "localhost/busybox:lab";

/// An ordinary user who may use sudo, logged in.
pub struct Login;

impl Login {
    pub fn start(lab: &Lab) -> Self {
        lab.afterwards("systemctl stop user-1000.slice user.slice systemd-logind");
        sh("systemctl start systemd-logind");
        Self
    }

    /// Runs a script in a session of its own.
    #[expect(clippy::unused_self, reason = "a session needs logind")]
    pub fn run(&self, script: &str) -> Done {
        finish(Command::new("runuser").args(["--login", "tester", "--command", script]))
    }
}

/// Installs the .deb in place of the bare program.
pub fn install_package(lab: &Lab) {
    lab.afterwards("dpkg --purge cpuherd; mv /tmp/bare /usr/local/bin/cpuherd");
    sh("mv /usr/local/bin/cpuherd /tmp/bare; dpkg -i packages/*.deb");
}

/// With no network, which the guest lacks.
pub fn docker(lab: &Lab) {
    lab.afterwards(
        "docker ps -q | xargs -r docker rm -f; systemctl stop lab-docker
        find /sys/fs/cgroup/*/docker -depth -type d -delete",
    );
    sh("systemd-run -q --collect -u lab-docker -p Type=notify -p Delegate=yes -E GOMAXPROCS=2 \
            dockerd --bridge none --iptables=false --ip6tables=false
        docker load -qi /opt/images/busybox.tar");
}

pub fn podman(lab: &Lab) {
    lab.afterwards(
        "podman rm -aft 0; systemctl stop machine.slice
         find /sys/fs/cgroup/cpuset/machine.slice -depth -type d -delete",
    );
    sh("podman load -qi /opt/images/busybox.tar");
    assert_eq!(sh("podman info -f '{{.Host.OCIRuntime.Name}}'"), "crun");
}

pub fn redis(lab: &Lab) -> u32 {
    lab.afterwards("systemctl stop redis-server");
    sh("systemctl start redis-server; systemctl show -P MainPID redis-server").parse().unwrap()
}

/// It balances every second, and leaves IRQs wherever it last put them.
pub fn irqbalance(lab: &Lab) -> u32 {
    lab.afterwards(
        "systemctl stop lab-irqbalance; for irq in /proc/irq/*/; do echo ff >$irq/smp_affinity; done",
    );
    let start = "systemd-run -q --collect -u lab-irqbalance -p RuntimeDirectory=irqbalance";
    let pid = sh(&format!("{start} irqbalance -f -t 1; systemctl show -P MainPID lab-irqbalance"));
    wait_until("irqbalance listens", || try_sh("ls /run/irqbalance/*.sock").status == Some(0));
    pid.parse().unwrap()
}

/// An LDAP server with the user `remote` in the groups `remotes` and `traders`, behind sssd.
pub fn directory(lab: &Lab) {
    lab.afterwards("systemctl stop sssd lab-slapd; rm -rf /etc/sssd/sssd.conf /tmp/ldap /var/lib/sss/{db/*,mc/*,pipes/nss}");
    sh("mkdir /tmp/ldap");
    write(
        "/tmp/ldap/slapd.conf",
        "include /etc/ldap/schema/core.schema\ninclude /etc/ldap/schema/cosine.schema\n\
         include /etc/ldap/schema/nis.schema\nmoduleload /usr/lib/ldap/back_mdb\n\
         database mdb\nsuffix o=lab\ndirectory /tmp/ldap\n",
    );
    write(
        "/tmp/ldap/entries",
        "dn: o=lab\nobjectClass: organization\no: lab\n\n\
         dn: uid=remote,o=lab\nobjectClass: account\nobjectClass: posixAccount\nuid: remote\n\
         cn: remote\nuidNumber: 5000\ngidNumber: 5000\nhomeDirectory: /home/remote\n\n\
         dn: cn=remotes,o=lab\nobjectClass: posixGroup\ncn: remotes\ngidNumber: 5000\n\n\
         dn: cn=traders,o=lab\nobjectClass: posixGroup\ncn: traders\ngidNumber: 5001\n\
         memberUid: remote\n",
    );
    write(
        "/etc/sssd/sssd.conf",
        "[sssd]\nservices = nss\ndomains = lab\n[domain/lab]\nid_provider = ldap\n\
         ldap_uri = ldap://127.0.0.1\nldap_search_base = o=lab\nldap_id_use_start_tls = false\n",
    );
    sh("chmod 600 /etc/sssd/sssd.conf; slapadd -f /tmp/ldap/slapd.conf -l /tmp/ldap/entries
        systemd-run -q --collect -u lab-slapd -p Type=forking slapd -f /tmp/ldap/slapd.conf -h ldap://127.0.0.1
        systemctl start sssd");
    wait_until("sssd knows the user", || try_sh("getent passwd remote").status == Some(0));
}

/// Returns once systemd has also written the cgroups, which it does after answering.
pub fn reload() {
    sh("systemctl daemon-reload; systemctl show -P Version");
}

/// Writes a unit's file, and has systemd read it.
pub fn unit_file(lab: &Lab, name: &str, content: &str) {
    let file = format!("/etc/systemd/system/{name}");
    lab.afterwards(&format!("systemctl stop {name}; rm {file}; systemctl reset-failed {name}"));
    write(file, content);
}
