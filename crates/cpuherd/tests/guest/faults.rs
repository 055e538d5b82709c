//! Lost state, a full disk, a restarted bus and `kill -9`: no pin is lost and no workload moves.

use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use crate::harness::{Driver, Setup, Test, guest_test};
use crate::lab::{Lab, STATE, allowed, assert_has, cpus};
use crate::shell::{read, sh, try_sh, wait_until, write};

pub fn tests() -> Vec<Test> {
    vec![
        guest_test!(an_unusable_state_file_is_rebuilt_from_the_cgroups),
        guest_test!(only_root_can_put_state_in_place).with(&[Driver::Cgroupfs]),
        guest_test!(a_full_state_disk_loses_nothing),
        guest_test!(a_restart_of_the_bus_goes_unnoticed).with(&[Driver::Systemd]),
        guest_test!(two_hundred_kills_during_churn).long(),
    ]
}

/// Three workloads that nothing may disturb.
struct Residents([u32; 3]);

impl Residents {
    fn start(lab: &Lab) -> Self {
        Self([
            lab.start("pair", "--cpuset 2-3 --memory 64Mi"),
            lab.start("single", "--cpuset 7"),
            lab.start("shared", "--cpus 0.5"),
        ])
    }

    #[track_caller]
    fn assert_in_place(&self) {
        let [pair, single, shared] = self.0.map(allowed);
        assert_eq!((pair, single), (cpus("2-3"), cpus("7")));
        assert!(shared.is_disjoint(&cpus("2-3,7")), "{shared}");
    }
}

fn an_unusable_state_file_is_rebuilt_from_the_cgroups(setup: Setup) {
    let lab = Lab::new(setup);
    let residents = Residents::start(&lab);
    let good = read(STATE);
    let boot = read("/proc/sys/kernel/random/boot_id");
    let containers = || ["pair", "single", "shared"].map(|name| lab.container(name));
    let before = containers();
    let cases = [
        (None, "read pair back from its cgroups"),
        (Some(String::new()), "is damaged"),
        (Some(good[..good.len() / 2].to_owned()), "is damaged"),
        (Some(good.replace("\"single\"", "\"../../x\"")), "is damaged"),
        (Some(good.replace(&boot, "another")), "is from another boot"),
        (Some(r#"{"format":99,"ledger":"of the future"}"#.to_owned()), "from a newer cpuherd"),
    ];
    for (content, expected) in &cases {
        sh(&format!("rm -f {STATE} {STATE}.*"));
        if let Some(content) = content {
            write(STATE, content);
        }
        let done = lab.cpuherd("run --cpus 4 -- grep Cpus_allowed_list /proc/self/status");
        assert_eq!(done.stdout, "Cpus_allowed_list:\t1,4-6", "{}", done.stderr);
        assert_has(&done.stderr, &[expected]);
        residents.assert_in_place();
        assert_eq!(containers(), before, "{expected}");
        if let Some(content) = content {
            let kept = if expected.contains("newer") {
                STATE.to_owned()
            } else {
                format!("{STATE}.unusable-1")
            };
            assert_eq!(&read(kept), content);
        }
    }
    sh(&format!("cpuherd stop --all; rm {STATE}"));
}

fn only_root_can_put_state_in_place(setup: Setup) {
    let lab = Lab::new(setup);
    sh("rm -rf /tmp/theirs; install -d -o nobody /tmp/theirs");
    for folder in ["/tmp", "/tmp/theirs"] {
        assert_has(
            &lab.cpuherd(&format!("run --state-dir {folder} -- true")).stderr,
            &["can be written by others than root"],
        );
    }
    lab.start_daemon();
    // Even if the socket's mode were opened up.
    sh("chmod 666 /run/cpuherd/daemon-3.sock");
    let as_nobody = std::thread::spawn(|| {
        rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(65534)).unwrap();
        std::io::read_to_string(UnixStream::connect("/run/cpuherd/daemon-3.sock").unwrap()).unwrap()
    });
    assert_has(&as_nobody.join().unwrap(), &["only root may command the daemon"]);
}

fn a_full_state_disk_loses_nothing(setup: Setup) {
    let lab = Lab::new(setup);
    lab.afterwards("umount /run/cpuherd");
    sh("mount -m -t tmpfs -o size=64k,mode=755 none /run/cpuherd");
    lab.start_daemon();
    let residents = Residents::start(&lab);
    lab.start("passing", "--cpuset 4-5");
    try_sh("cat /dev/zero >/run/cpuherd/filler");

    let refused = lab.cpuherd("run --cpus 1 -- true");
    assert_eq!(refused.status, Some(125));
    assert_has(&refused.stderr, &["No space left on device"]);
    sh("cpuherd stop passing");
    assert_eq!(allowed(residents.0[2]), cpus("0-1,4-6"));
    assert_eq!(lab.daemon_log().matches("No space left").count(), 1, "{}", lab.daemon_log());
    lab.kill_daemon();
    lab.start_daemon();
    residents.assert_in_place();

    sh("rm /run/cpuherd/filler");
    lab.await_log("the state file is in order again");
    sh("cpuherd run --cpus 4 -- true");
    residents.assert_in_place();
}

fn a_restart_of_the_bus_goes_unnoticed(setup: Setup) {
    let lab = Lab::new(setup);
    lab.afterwards("systemctl start dbus.socket dbus.service");
    lab.start_daemon();
    let residents = Residents::start(&lab);
    for change in [
        "systemctl stop dbus.socket dbus.service",
        "systemctl start dbus.socket dbus.service",
        "systemctl restart dbus.service",
        "systemctl daemon-reexec",
    ] {
        sh(change);
        assert_eq!(
            sh("cpuherd run -q --cpuset 4 -- grep Cpus_allowed_list /proc/self/status 2>&1"),
            "Cpus_allowed_list:\t4"
        );
        residents.assert_in_place();
    }
}

fn two_hundred_kills_during_churn(setup: Setup) {
    let lab = Lab::new(setup);
    let residents = Residents::start(&lab);
    // Each marks its CPU while it runs, and checks that the shared workload is not on it.
    write("/tmp/churn.sh", &format!(
        "list() {{ while read -r key list; do [ $key = Cpus_allowed_list: ] && break; done </proc/$1/status; }}
        list self; cpu=$list; set -C
        case $cpu in 1|4|5|6) ;; *) echo \"got $cpu\" >>/tmp/violations ;; esac
        exec 9>>/tmp/cpu$cpu; flock -n 9 || echo \"shared $cpu\" >>/tmp/violations
        echo $cpu >>/tmp/ran; sleep 0.3
        list {}; for part in $(IFS=,; echo $list); do
            [ $cpu -lt ${{part%-*}} ] || [ $cpu -gt ${{part#*-}} ] || echo \"pool $list has $cpu\" >>/tmp/violations
        done
        list self; [ $list = $cpu ] || echo \"moved from $cpu to $list\" >>/tmp/violations",
        residents.0[2]
    ));
    sh(": >/tmp/violations; : >/tmp/ran");
    let churn = || -> Child {
        let arguments =
            ["run", "-q", "--cpus", "1", "--memory", "32Mi", "--", "sh", "/tmp/churn.sh"];
        Command::new("cpuherd")
            .args(arguments)
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    };
    let start = std::time::Instant::now();
    assert!(churn().wait().unwrap().success());
    let lifetime = start.elapsed();

    lab.launch_daemon();
    for round in 0..100_u32 {
        let (mut victim, survivor) = (churn(), churn());
        // The kills sweep across two lifetimes, since two runs take turns.
        let moment = |step: u32| lifetime * (round * step % 100) / 100 + Duration::from_millis(1);
        std::thread::sleep(moment(37));
        lab.kill_daemon();
        std::thread::sleep(moment(59));
        victim.kill().unwrap();
        victim.wait().unwrap();
        residents.assert_in_place();
        lab.launch_daemon();
        let done = survivor.wait_with_output().unwrap();
        assert!(done.status.success(), "round {round}: {}", String::from_utf8_lossy(&done.stderr));
        residents.assert_in_place();
    }
    wait_until("the daemon has reclaimed the rest", || allowed(residents.0[2]) == cpus("0-1,4-6"));
    assert_eq!(read("/tmp/violations"), "");
    assert!(read("/tmp/ran").lines().count() > 100);
    wait_until("only the residents are left", || {
        let state: serde_json::Value = serde_json::from_str(&read(STATE)).unwrap();
        state["ledger"]["workloads"].as_array().unwrap().len() == residents.0.len()
    });
    assert!(!Path::new(&format!("{STATE}.unusable-1")).exists());
}
