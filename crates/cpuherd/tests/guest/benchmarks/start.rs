//! How long `run --cpus 1 -- true` takes, beside other ways to run `true` on one CPU.

use std::io::Read;
use std::process::{Command, Stdio};
use std::time::Instant;

use super::{Row, SETUP, median};
use crate::harness::{Driver, Setup};
use crate::lab::Lab;
use crate::shell::{sh, wait_until, write};

const ROUNDS: usize = 21;
const CROWD: usize = 200;

/// Commands that run one after the other, with no shell.
type Job<'a> = &'a [&'a str];

const BY_DEFAULT: Job = &["cpuherd run --cpus 1 -- true"];
/// What the peers do: they keep nobody off the CPU.
const LIKE_PEERS: Job = &["cpuherd run --cpus 1 --isolate workloads -- true"];
const SYSTEMD_RUN: Job = &["systemd-run --scope -p AllowedCPUs=1 true"];
/// These are timed until the command speaks.
const FIRST_INSTRUCTION: Job = &["cpuherd run --cpus 1 -- echo"];
const SYSTEMD_RUNS_FIRST: Job = &["systemd-run --scope -p AllowedCPUs=1 echo"];
const TASKSET: Job = &["taskset -c 1 true"];
const CGROUP_TOOLS: Job = &[
    "cgcreate -g cpuset:/job",
    "cgset -r cpuset.cpus=1 job",
    "cgexec -g cpuset:/job true",
    "cgdelete -g cpuset:/job",
];

fn milliseconds(job: Job) -> f64 {
    let (start, mut spoke) = (Instant::now(), None);
    for line in job {
        let mut words = line.split(' ');
        let mut command = Command::new(words.next().unwrap());
        let mut child =
            command.args(words).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        if line.ends_with("echo") {
            child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
            spoke = Some(start.elapsed());
        }
        let status = child.wait().unwrap();
        assert!(status.success(), "{line}: {status}");
    }
    spoke.unwrap_or(start.elapsed()).as_secs_f64() * 1e3
}

/// The median of each. They take turns, and systemd finishes with one before the next starts.
fn race<const N: usize>(jobs: [Job; N]) -> [f64; N] {
    let round = |_| {
        jobs.map(|job| {
            let took = milliseconds(job);
            wait_until("systemd is idle", || sh("systemctl list-jobs --no-legend").is_empty());
            took
        })
    };
    let rounds: Vec<_> = (0..ROUNDS).map(round).collect();
    std::array::from_fn(|at| median(rounds.iter().map(|round| round[at]).collect()))
}

fn row(work: &'static str, ours: f64, peer: &'static str, theirs: f64, limit: Option<f64>) -> Row {
    Row { work, peer, unit: "ms", ours, theirs, limit }
}

/// With so many shared workloads running, of the three classes in turn.
fn among_a_crowd(lab: &Lab) -> f64 {
    let sizes = ["", "--cpus 0.5", "--memory 8Mi"].iter().cycle();
    for size in sizes.take(CROWD) {
        sh(&format!("exec cpuherd run --quiet --detach {size} -- sleep 99999 >/dev/null"));
    }
    assert_eq!(lab.status()["workloads"].as_array().unwrap().len(), CROWD);
    let [took] = race([BY_DEFAULT]);
    took
}

pub fn run() -> Vec<Row> {
    let lab = Lab::new(SETUP);
    let jobs = [BY_DEFAULT, SYSTEMD_RUN, FIRST_INSTRUCTION, SYSTEMD_RUNS_FIRST];
    let [alone, peer, first, peers_first] = race(jobs);
    let mut rows = vec![
        row("run, with no daemon", alone, "systemd-run", peer, Some(2.0)),
        row("  to its first instruction", first, "systemd-run", peers_first, None),
    ];
    // It keeps cpuherd's slice, as the host keeps the one that `systemd-run` uses.
    lab.start_daemon();
    let [served, peer, first, peers_first] = race(jobs);
    lab.stop_daemon();
    rows.extend([
        row("run, with a daemon", served, "systemd-run", peer, Some(1.0)),
        row("  to its first instruction", first, "systemd-run", peers_first, None),
        row("run among 200 workloads", among_a_crowd(&lab), "among none", alone, Some(2.0)),
    ]);
    drop(lab);

    let lab = Lab::new(Setup { driver: Driver::Cgroupfs, ..SETUP });
    // Neither side is to pay for turning controllers on, and systemd would turn them off again.
    sh("systemd-run -q -u controllers -p Delegate=yes sleep 99999");
    write("/sys/fs/cgroup/cgroup.subtree_control", "+cpuset +cpu +memory +pids");
    let [alone, plain, peer, floor] = race([BY_DEFAULT, LIKE_PEERS, CGROUP_TOOLS, TASKSET]);
    rows.extend([
        row("run, cgroupfs driver", alone, "cgroup-tools", peer, Some(1.0)),
        row("  with --isolate workloads", plain, "cgroup-tools", peer, None),
        row("  with --isolate workloads", plain, "taskset", floor, None),
        row("  among 200 workloads", among_a_crowd(&lab), "among none", alone, Some(2.0)),
    ]);
    std::mem::forget(lab);
    rows
}
