//! An upgrade: what the last release started, pinned and stored is this program's to keep and undo.

use serde_json::Value;

use crate::harness::{Driver, Setup, Test, guest_test};
use crate::isolation::host::{intruders, main_process};
use crate::lab::{Lab, allowed, assert_has, cpus};
use crate::lived_in::record::HostRecord;
use crate::shell::{read, sh, wait_until, write};

/// Each replaces the program as a package does. Processes that run keep the one that they have.
pub const DOWNGRADE: &str = "install previous/cpuherd /usr/local/bin/";
pub const UPGRADE: &str = "install program/cpuherd /usr/local/bin/";

const UNIT: &str = "/run/systemd/system/db.service";

pub fn tests() -> Vec<Test> {
    let tests = [
        guest_test!(commands_take_over_its_workloads_and_pins),
        guest_test!(the_daemon_takes_over_its_workloads_and_pins),
        guest_test!(its_repair_records_and_snapshots_open),
    ];
    tests.into_iter().map(|test| test.with(&[Driver::Systemd]).long()).collect()
}

fn before_the_upgrade(setup: Setup) -> Lab {
    let lab = Lab::new(setup);
    lab.afterwards(UPGRADE);
    sh(DOWNGRADE);
    lab
}

/// The fields of `status` that say who holds what.
fn holdings(status: &Value) -> Vec<String> {
    let list = |key: &str| status[key].as_array().unwrap().iter();
    let workloads = list("workloads").map(|workload| {
        let main = &workload["containers"]["main"];
        let fields = ["exclusive", "cpus", "mems", "cgroup"].map(|key| main[key].to_string());
        format!("{} {} {fields:?}", workload["name"], workload["qosClass"])
    });
    let units =
        list("units").map(|it| format!("{} {} {}", it["name"], it["cpus"], it["isolation"]));
    let pools = ["sharedCPUs", "reservedCPUs"].map(|key| status[key].to_string());
    workloads.chain(units).chain(pools).collect()
}

fn commands_take_over_its_workloads_and_pins(setup: Setup) {
    take_over(setup, |_| ());
}

fn the_daemon_takes_over_its_workloads_and_pins(setup: Setup) {
    take_over(setup, |lab| {
        lab.stop_daemon();
        lab.start_daemon();
    });
}

fn take_over(setup: Setup, restart_daemon: fn(&Lab)) {
    let lab = before_the_upgrade(setup);
    lab.afterwards(&format!("cpuherd reset --yes; systemctl stop db; rm {UNIT}"));
    write(UNIT, "[Service]\nType=exec\nExecStart=sleep 9999\n");
    sh("systemctl start db");
    let as_found = HostRecord::take();

    restart_daemon(&lab);
    let quiet = lab.start("quiet", "--cpuset 2-3 --memory 64Mi --isolate full");
    let brief = lab.start("brief", "--cpuset 4");
    let shared = lab.start("shared", "--cpus 0.5");
    sh("cpuherd pin --unit db --cpuset 6-7 --persist");
    let places = || [quiet, brief, shared, main_process("db")].map(|pid| allowed(pid).to_string());
    wait_until("each has its CPUs", || places() == ["2-3", "4", "0-1,5", "6-7"]);
    let (held, as_left) = (holdings(&lab.status()), HostRecord::take());

    sh(UPGRADE);
    restart_daemon(&lab);
    sh("cpuherd reload");
    assert_eq!(holdings(&lab.status()), held);
    // A pinned workload is protected from reclaim now, which systemd saves for cpuherd's own slice.
    let mut differences = as_left.differences();
    differences.retain(|it| !it.what.starts_with("/run/systemd/transient/cpuherd.slice.d/"));
    assert_eq!(differences, []);

    // Both programs now keep the ledger: the earlier one's `run` gives back what it held.
    assert_eq!(lab.cpuherd("run --cpuset 4 -- true").status, Some(125));
    let newcomer = lab.start("newcomer", "--cpuset 5");
    sh(&format!("kill {brief}"));
    wait_until("its CPU is back in the pool", || allowed(shared) == cpus("0-1,4"));
    sh("systemctl restart db");
    for (pid, list) in [(quiet, "2-3"), (newcomer, "5"), (main_process("db"), "6-7")] {
        wait_until("it has its CPUs to itself", || {
            allowed(pid) == cpus(list) && intruders(&cpus(list), pid).is_empty()
        });
    }

    lab.stop_daemon();
    assert_has(&sh("cpuherd reset"), &["stop pinning db.service at boot"]);
    sh("cpuherd reset --yes");
    assert_eq!([quiet, main_process("db")].map(allowed), [cpus("0-7"), cpus("0-7")]);
    sh("cpuherd stop --all");
    wait_until("every run has ended", || sh("pgrep -c ^cpuherd || true") == "0");
    assert_eq!(sh("find /etc/systemd/system -name '*cpuherd*'"), "");
    as_found.assert_same();
}

fn its_repair_records_and_snapshots_open(setup: Setup) {
    let lab = before_the_upgrade(setup);
    let folder = tempfile::tempdir_in("/var/tmp").unwrap();
    let root = folder.path().display();
    let checkpoint = format!("{root}/var/lib/kubelet/cpu_manager_state");
    sh(&format!("install -D -m 600 /dev/null {checkpoint}"));
    write(&checkpoint, r#"{"policyName":"#);
    write(
        format!("{root}/var/lib/kubelet/config.yaml"),
        "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\nmaxPods: 42\n",
    );
    lab.start("pinned", "--cpus 2 --memory 64Mi");
    let held = holdings(&lab.status());
    let repair = format!("cpuherd repair --yes --kubelet-version 1.34 --root {root}");
    sh(&format!(
        "cpuherd snapshot /tmp/host.tar.gz; cpuherd snapshot --root {root} /tmp/kubelet.tar.gz; {repair}"
    ));
    assert_has(&read(&checkpoint), &[r#""policyName":"none""#]);

    sh(UPGRADE);
    let json = |arguments| serde_json::from_str::<Value>(&lab.cpuherd(arguments).stdout).unwrap();
    assert_eq!(holdings(&json("status -o json --root /tmp/host.tar.gz")), held);
    assert_eq!(json("config -o json --root /tmp/kubelet.tar.gz")["effective"]["maxPods"], 42);
    assert_has(
        &lab.cpuherd("doctor --root /tmp/kubelet.tar.gz").stdout,
        &["cpu-checkpoint-unreadable"],
    );
    sh(&format!("{repair} --undo --allow-moves"));
    assert_eq!(read(&checkpoint), r#"{"policyName":"#);
}
