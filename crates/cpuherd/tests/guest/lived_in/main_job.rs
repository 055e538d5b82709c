//! `sudo cpuherd run` from the .deb, and the users that a command can run as.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use super::record::HostRecord;
use super::services::{self, Login};
use crate::harness::{Hierarchy, Setup, Test, guest_test};
use crate::isolation::host::intruders;
use crate::lab::{Lab, allowed, assert_has, cpus};
use crate::shell::{read, sh, wait_until, write};

pub fn tests() -> Vec<Test> {
    vec![
        guest_test!(a_user_runs_a_server_with_sudo_and_the_host_is_as_before).core(),
        guest_test!(users_come_from_every_source_and_no_nss_module_is_loaded).on(&[Hierarchy::V2]),
        guest_test!(redis_is_pinned_beside_irqbalance).on(&[Hierarchy::V2]),
    ]
}

const SERVER: &str = r"#!/bin/sh
id
grep Cpus_allowed_list /proc/self/status /proc/$PPID/status -h | cut -f2
grep -o 'session-.*scope' /proc/$PPID/cgroup | head -n 1 | cut -c -7
path=$(sed -n 's/^0:://p; s/^[0-9]*:memory://p' /proc/self/cgroup | head -n 1)
cat /sys/fs/cgroup$path/memory.max /sys/fs/cgroup/memory$path/memory.limit_in_bytes 2>/dev/null
exit 7
";

fn a_user_runs_a_server_with_sudo_and_the_host_is_as_before(setup: Setup) {
    let lab = Lab::new(setup);
    sh("rm -r /etc/cpuherd; grep -q '^group:.*systemd' /etc/nsswitch.conf");
    services::install_package(&lab);
    services::redis(&lab);
    let login = Login::start(&lab);
    lab.afterwards("rm /home/tester/server");
    write("/home/tester/server", SERVER);
    sh("chmod +x /home/tester/server");
    let identity = login.run("id").stdout;
    assert_has(&identity, &["uid=1000(tester)", "(sudo)", "(users)"]);

    let before = HostRecord::take();
    let done = login.run("sudo cpuherd run --cpus 2 --memory 256Mi -- ./server");
    assert_eq!(done.status, Some(7), "{}", done.stderr);
    assert_eq!(
        done.stderr,
        "cpuherd: server gets CPUs 2-3 and 256Mi on node 0, as tester; no other process runs there, but interrupts can"
    );
    let lines: Vec<_> = done.stdout.lines().collect();
    assert_eq!(lines, [&identity, "2-3", "0-1,4-7", "session", "268435456"]);
    before.assert_same();
    assert_eq!(sh("redis-cli ping"), "PONG");

    // The record does notice.
    lab.start("db", "--cpus 2");
    let changed: Vec<_> = before.differences().into_iter().map(|one| one.what).collect();
    assert_has(&changed.join("\n"), &["affinity of systemd (1)", "redis-server", "kcompactd0"]);
}

fn users_come_from_every_source_and_no_nss_module_is_loaded(setup: Setup) {
    let lab = Lab::new(setup);
    services::directory(&lab);
    lab.afterwards("rm -r /run/userdb /tmp/trace");
    sh(r#"mkdir /run/userdb; cd /run/userdb
        echo '{"userName": "record", "uid": 6000, "gid": 100}' >record.user; ln -s record.user 6000.user"#);
    let who = |flags: &str| {
        let traced = "strace -o /tmp/trace -e trace=openat";
        let seen = sh(&format!(
            "{traced} cpuherd run -q {flags} -- sh -c 'echo $USER $HOME $(id -u; id -G)'"
        ));
        let trace = read("/tmp/trace");
        assert!(trace.contains("/proc/") && !trace.contains("libnss"), "{trace}");
        seen
    };
    assert_eq!(who("--user remote"), "remote /home/remote 5000 5000 5001");
    assert_eq!(who("--user 5000:traders"), "remote /home/remote 5000 5001");
    assert_eq!(who("--user record"), "record /home/record 6000 100");
    assert_eq!(who("--user tester:remotes"), "tester /home/tester 1000 5000 27 100");
    assert_has(&lab.cpuherd("run --user absent -- true").stderr, &["there is no user \"absent\""]);

    let without_getent = "unshare -m sh -c 'mount -t tmpfs none /usr/bin; exec cpuherd run -q --user tester -- /tmp/id -G'";
    lab.afterwards("rm /tmp/id");
    assert_eq!(sh(&format!("cp /usr/bin/id /tmp/; {without_getent}")), "1000 27 100");

    lab.afterwards("rm /tmp/kubeconfig /tmp/said");
    write(
        "/tmp/kubeconfig",
        "current-context: a\ncontexts: [{name: a, context: {cluster: a, user: a}}]\n\
         clusters: [{name: a, cluster: {server: 'http://absent.invalid'}}]\n\
         users: [{name: a, user: {token: a}}]\n",
    );
    // Its threads are traced, and not the `journalctl` that it may start.
    sh("strace -b execve -fo /tmp/trace -e trace=openat cpuherd daemon --nri --kubeconfig /tmp/kubeconfig 2>/tmp/said &
        for _ in $(seq 600); do grep -q 'ready (' /tmp/said && grep -q 'API server' /tmp/said && break; sleep 0.1; done
        pkill -P $!; wait $!");
    let trace = read("/tmp/trace");
    assert!(trace.contains("/etc/hosts") && !trace.contains("libnss"), "{trace}");
}

fn redis_is_pinned_beside_irqbalance(setup: Setup) {
    let lab = Lab::new(setup);
    let (redis, balancer) = (services::redis(&lab), services::irqbalance(&lab));
    let banned = || {
        let mut socket =
            UnixStream::connect(format!("/run/irqbalance/irqbalance{balancer}.sock")).unwrap();
        socket.write_all(b"setup").unwrap();
        let mut answer = String::new();
        socket.read_to_string(&mut answer).unwrap();
        u32::from_str_radix(answer.rsplit(' ').next().unwrap().trim_end_matches('\0'), 16).unwrap()
    };
    lab.afterwards("cpuherd reset --yes");
    sh("cpuherd pin --unit redis-server --cpus 2 --isolate full");
    assert_eq!(allowed(redis), cpus("2-3"));
    wait_until("nothing else may run there", || intruders(&cpus("2-3"), redis).is_empty());
    wait_until("irqbalance keeps off", || banned() == 0b1100);
    assert_eq!(sh("redis-cli ping"), "PONG");
    sh("cpuherd unpin --unit redis-server");
    wait_until("irqbalance has every CPU", || banned() == 0);
    assert_eq!(allowed(redis), cpus("0-7"));
}
