//! The daemon: its unit, its silence on a settled node, and its answers to drift and bad settings.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use crate::harness::{Driver, Setup, Test, guest_test};
use crate::lab::{Lab, allowed, assert_has, cpus};
use crate::shell::{read, sh, try_sh, wait_until, write};

pub fn tests() -> Vec<Test> {
    vec![
        guest_test!(its_unit_is_ready_watched_and_logs_fields).with(&[Driver::Systemd]),
        guest_test!(it_reclaims_what_a_killed_run_held),
        guest_test!(overwritten_values_are_repaired),
        guest_test!(a_command_says_whom_it_waits_for_and_can_be_cancelled)
            .with(&[Driver::Cgroupfs]),
        guest_test!(it_backs_off_from_another_writer).with(&[Driver::Cgroupfs]),
        guest_test!(bad_settings_are_rejected_once_and_the_old_ones_hold).with(&[Driver::Cgroupfs]),
        guest_test!(a_settled_node_sees_no_write_and_no_fork_in_a_minute).long(),
    ]
}

fn its_unit_is_ready_watched_and_logs_fields(setup: Setup) {
    let lab = Lab::new(setup);
    lab.afterwards(
        "systemctl stop cpuherd; rm /run/systemd/system/cpuherd.service; systemctl daemon-reload",
    );
    sh(
        "cp packaging/systemd/cpuherd.service /run/systemd/system/; systemctl daemon-reload; systemctl start cpuherd",
    );
    let show = |property: &str| sh(&format!("systemctl show cpuherd -P {property}"));
    assert_eq!(sh("stat -c '%U %a' /run/cpuherd/daemon-3.sock"), "root 600");
    assert_has(&lab.cpuherd("daemon").stderr, &["already running"]);
    assert_has(&lab.cpuherd("reset --yes").stderr, &["the daemon is running"]);

    let pinned = lab.start("db", "--cpuset 2-3");
    let entry = || sh("journalctl -b -o cat CPUHERD_EVENT=admitted CPUHERD_WORKLOAD=db PRIORITY=6");
    wait_until("the journal has the entry", || entry() == "db gets exclusive CPUs 2-3");
    let beat = show("WatchdogTimestampMonotonic");
    wait_until("the watchdog is fed", || show("WatchdogTimestampMonotonic") != beat);
    sh("systemctl reload cpuherd; systemctl restart cpuherd; systemctl stop cpuherd");
    assert_eq!((show("Result"), allowed(pinned)), ("success".to_owned(), cpus("2-3")));
}

fn a_command_says_whom_it_waits_for_and_can_be_cancelled(setup: Setup) {
    let lab = Lab::new(setup);
    let pinned = lab.start("db", "--cpuset 2-3");
    lab.afterwards("rm /tmp/said");
    let cancelled = || {
        let script = "cpuherd resize db --cpus 1 2>/tmp/said &
            for _ in $(seq 600); do grep -q waiting /tmp/said && break; sleep 0.1; done
            kill $!; wait $!";
        assert_eq!(try_sh(script).status, Some(143));
        read("/tmp/said")
    };

    let lock = lab.by_version("/sys/fs/cgroup/cpuset", "/sys/fs/cgroup");
    let lock = sh(&format!("find {lock} -name .cpuherd-lock"));
    let mut holder = Command::new("flock").args(["-F", &lock, "sleep", "9999"]).spawn().unwrap();
    wait_until("it has the lock", || try_sh(&format!("flock -n {lock} true")).status == Some(1));
    sh(&format!("kill -STOP {}", holder.id()));
    let said = cancelled();
    holder.kill().unwrap();
    holder.wait().unwrap();
    assert_has(&said, &[&format!("(process {}, stopped), which holds", holder.id())]);

    let daemon = lab.start_daemon();
    sh(&format!("kill -STOP {daemon}"));
    let said = cancelled();
    sh(&format!("kill -CONT {daemon}; cpuherd run -q -- true"));
    assert_has(&said, &[&format!("cpuherd (process {daemon}, stopped), the node's daemon")]);
    assert_eq!(allowed(pinned), cpus("2-3"), "a cancelled request is not served later");
}

fn it_reclaims_what_a_killed_run_held(setup: Setup) {
    let lab = Lab::new(setup);
    lab.start_daemon();
    let (shared, pinned) = (lab.start("shared", ""), lab.start("pinned", "--cpuset 6-7"));
    sh(&format!("run=$(ps -o ppid= -p {pinned}); kill -9 $(pgrep -x cpuherd-pause -P $run) $run"));
    wait_until("its pause process has gone", || sh("pgrep -cx cpuherd-pause") == "1");
    assert_eq!(allowed(shared), cpus("0-5"));
    sh(&format!("kill {pinned}"));
    let took = wait_until("the pool has regrown", || allowed(shared) == cpus("0-7"));
    println!("the pool regrew within {took:?}");
    lab.await_log("pinned has ended");
}

/// The five values of which a kubelet repairs one, each with the value that overwrites it.
fn five_values(lab: &Lab) -> [(PathBuf, &'static str); 5] {
    lab.start("shared", "--cpus 0.5");
    lab.start("pinned", "--cpuset 2-3 --memory 128Mi");
    let (shared, pinned) = (lab.cgroup("shared"), lab.cgroup("pinned"));
    let up = |cgroup: &PathBuf, levels| cgroup.ancestors().nth(levels).unwrap().to_owned();
    [
        (lab.control(&up(&shared, lab.by_version(0, 2)), "cpuset.cpus"), "0-7"),
        (lab.control(&pinned, "cpuset.cpus"), "7"),
        (lab.memory_limit(&up(&pinned, 1)), "999997440"),
        (lab.memory_limit(&up(&pinned, 2)), "999997440"),
        (lab.weight(&up(&shared, 2)), "777"),
    ]
}

fn overwritten_values_are_repaired(setup: Setup) {
    let lab = Lab::new(setup);
    lab.start_daemon();
    for (file, wrong) in five_values(&lab) {
        let right = read(&file);
        assert_ne!(right, wrong);
        write(&file, wrong);
        let took = wait_until("it is repaired", || read(&file) == right);
        println!("{} was repaired within {took:?}", file.display());
        lab.await_log(&format!("something set {} to {wrong}; it is {right} again", file.display()));
    }
}

fn it_backs_off_from_another_writer(setup: Setup) {
    let lab = Lab::new(setup);
    lab.start_daemon();
    lab.start("pinned", "--cpuset 2-3");
    let file = lab.control(&lab.cgroup("pinned"), "cpuset.cpus");
    for _ in 0..8 {
        write(&file, "7");
        wait_until("it is repaired", || read(&file) == "2-3");
    }
    let log = lab.daemon_log();
    assert_eq!(
        (log.matches("something set").count(), log.matches("another writer keeps").count()),
        (4, 1),
        "{log}"
    );
    assert_has(&log, &[&format!("another writer keeps setting {} to 7", file.display())]);
    // By now it waits eight seconds between repairs.
    write(&file, "7");
    std::thread::sleep(Duration::from_secs(2));
    assert_eq!(read(&file), "7");
}

fn bad_settings_are_rejected_once_and_the_old_ones_hold(setup: Setup) {
    let lab = Lab::with_settings(setup, "reservedSystemCPUs: '0-1'");
    lab.start_daemon();
    let pinned = lab.start("pinned", "--cpuset 2-3");
    lab.configure("cpuManagerPolicy: dynamic\nreservedSystemCPUs: '2,99'");
    lab.await_log("is rejected");
    assert_has(&lab.daemon_log(), &["dynamic", "99"]);
    assert_eq!(lab.cpuherd("reload").status, Some(2));
    sh("touch /etc/cpuherd/config.yaml; cpuherd run --cpus 1 -- true");
    assert_eq!(lab.daemon_log().matches("is rejected").count(), 1);

    lab.kill_daemon();
    lab.start_daemon();
    assert_eq!(
        (lab.status()["reservedCPUs"].as_str(), allowed(pinned)),
        (Some("0-1"), cpus("2-3"))
    );
    lab.configure("reservedSystemCPUs: '7'");
    wait_until("the good settings hold", || lab.status()["reservedCPUs"] == "7");

    // Neither a file that only the machine contradicts nor a restart undoes what `reload` named.
    write("/tmp/named.yaml", "reservedSystemCPUs: '6'");
    sh("cpuherd reload --config /tmp/named.yaml");
    write("/tmp/named.yaml", "reservedSystemCPUs: '2,99'");
    lab.kill_daemon();
    lab.start_daemon();
    assert_eq!((lab.status()["reservedCPUs"].as_str(), allowed(pinned)), (Some("6"), cpus("2-3")));
}

fn a_settled_node_sees_no_write_and_no_fork_in_a_minute(setup: Setup) {
    let lab = Lab::new(setup);
    let daemon = lab.start_daemon();
    let [(file, wrong), ..] = five_values(&lab);
    let trace = |seconds: &str| {
        let arguments =
            ["-s", "INT", seconds, "strace", "-f", "-o", "/tmp/calls", "-p", &daemon.to_string()];
        Command::new("timeout").args(arguments).spawn().unwrap()
    };
    let changes = || {
        let calls = "write|writev|pwrite64|send(to|msg)|mkdir(at)?|rmdir|unlink(at)?|rename(at2?)?|fsetxattr|clone3?|v?fork|execve";
        try_sh(&format!("grep -E '^[0-9]+ +({calls})\\(|O_WRONLY|O_RDWR' /tmp/calls")).stdout
    };
    let mut strace = trace("600");
    wait_until("strace has attached", || {
        !read(format!("/proc/{daemon}/status")).contains("TracerPid:\t0")
    });
    write(file, wrong);
    lab.await_log("event=\"repaired\"");
    sh(&format!("kill -INT {}", strace.id()));
    strace.wait().unwrap();
    assert_ne!(changes(), "", "a repair does not show in the trace");

    trace("65").wait().unwrap();
    assert_eq!(changes(), "");
    assert_has(&read("/tmp/calls"), &["cpuset.cpus"]);
}
