//! `run --wait`: in order of arrival, with no daemon and no polling.

use std::collections::BTreeMap;
use std::process::{Child, Command, Stdio};

use cpuherd_model::CpuSet;

use crate::harness::{Driver, Setup, Test, guest_test};
use crate::lab::{Lab, assert_has, cpus};
use crate::shell::{read, sh, try_sh, wait_until, write};

pub fn tests() -> Vec<Test> {
    vec![
        guest_test!(twenty_jobs_run_in_order_and_never_overlap).with(&[Driver::Systemd]),
        guest_test!(a_waiter_sleeps_is_not_overtaken_and_can_give_up).with(&[Driver::Cgroupfs]),
    ]
}

fn waiting(lab: &Lab) -> Vec<String> {
    let status = lab.status();
    let names =
        status["waiting"].as_array().unwrap().iter().map(|one| one["name"].as_str().unwrap());
    names.map(String::from).collect()
}

fn enqueue(lab: &Lab, name: &str, rest: &str) -> Child {
    let script = format!("exec cpuherd run -q --wait --name {name} {rest}");
    let child = Command::new("sh").args(["-c", &script]).stdin(Stdio::null()).spawn().unwrap();
    wait_until("it is in the queue", || waiting(lab).last().is_some_and(|last| last == name));
    child
}

fn twenty_jobs_run_in_order_and_never_overlap(setup: Setup) {
    const SIZES: [usize; 20] = [3, 1, 7, 2, 1, 4, 1, 1, 6, 2, 5, 1, 2, 7, 1, 3, 2, 4, 1, 2];
    const KILLED: [usize; 4] = [0, 5, 6, 19];
    const KILLED_WHILE_RUNNING: usize = 8;
    let lab = Lab::new(setup);
    sh(": >/tmp/jobs");
    write(
        "/tmp/job",
        &format!(
            "echo start $1 $CPUHERD_EXCLUSIVE_CPUS $(grep Cpus_allowed_list /proc/self/status) >>/tmp/jobs
             [ $1 != {KILLED_WHILE_RUNNING} ] || kill -9 $PPID
             [ $1 != 3 ] || until grep -q '^start 4 ' /tmp/jobs; do sleep 0.1; done
             sleep 0.$(($1 % 4 + 2)); echo end $1 >>/tmp/jobs"
        ),
    );
    lab.start("blocker", "--cpus 7");
    // Each job's cgroup is made under the lock, so those are in the order of admission.
    let join = |(job, size)| {
        let script = format!(
            "sh -c 'echo {job} $(stat -c %i /sys/fs/cgroup{}/cpuherd.slice/cpuherd-job{job}.scope) >>/tmp/order; exec sh /tmp/job {job}'",
            lab.by_version("/pids", "")
        );
        enqueue(&lab, &format!("job{job}"), &format!("--cpus {size} -- {script}"))
    };
    sh(": >/tmp/order");
    let mut jobs: Vec<_> = SIZES.into_iter().enumerate().map(join).collect();
    assert_has(&sh("cpuherd status"), &["WAITING", "job19"]);
    for job in KILLED {
        jobs[job].kill().unwrap();
    }
    let expected: Vec<_> = (0..SIZES.len()).filter(|job| !KILLED.contains(job)).collect();
    let names: Vec<_> = expected.iter().map(|job| format!("job{job}")).collect();
    wait_until("the killed ones are gone", || waiting(&lab) == names);

    sh("cpuherd stop blocker");
    for (job, mut child) in jobs.into_iter().enumerate() {
        let is_killed = KILLED.contains(&job) || job == KILLED_WHILE_RUNNING;
        assert_eq!(child.wait().unwrap().success(), !is_killed, "job {job}");
    }
    let order = sh("sort -nk 2 /tmp/order | cut -d ' ' -f 1");
    assert_eq!(order.lines().map(|job| job.parse().unwrap()).collect::<Vec<usize>>(), expected);
    let (mut running, mut most) = (BTreeMap::<usize, CpuSet>::new(), 0);
    for line in read("/tmp/jobs").lines() {
        let words: Vec<_> = line.split(' ').collect();
        let job = words[1].parse().unwrap();
        if let ["start", _, granted, _, allowed] = words[..] {
            assert_eq!((granted, cpus(allowed).len()), (allowed, SIZES[job]));
            assert!(
                running.values().all(|other| other.is_disjoint(&cpus(allowed))),
                "{line}: {running:?}"
            );
            running.insert(job, cpus(allowed));
        } else {
            running.remove(&job).unwrap();
        }
        most = most.max(running.len());
    }
    assert!(running.is_empty() && most > 1, "{running:?}, {most}");
}

fn a_waiter_sleeps_is_not_overtaken_and_can_give_up(setup: Setup) {
    let lab = Lab::new(setup);
    assert_has(&lab.cpuherd("run --wait --cpus 8 -- true").stderr, &["was refused"]);
    lab.start("blocker", "--cpus 4");
    let late = lab.cpuherd("run --wait=300ms --cpus 4 -- true");
    assert_eq!(late.status, Some(125));
    assert_has(&late.stderr, &["waits for room", "gave up waiting", "was refused"]);

    let mut cancelled = enqueue(&lab, "cancelled", "--detach --cpus 4 -- true");
    cancelled.kill().and_then(|()| cancelled.wait()).unwrap();
    wait_until("its waiter has gone too", || waiting(&lab).is_empty());

    let mut large = enqueue(&lab, "large", "--cpus 6 -- true");
    assert_has(&lab.cpuherd("run --cpus 1 -- true").stderr, &["would overtake 1 job", "--wait"]);
    assert_has(&lab.cpuherd("run --wait=0 --cpus 1 -- true").stderr, &["1 job still before it"]);
    sh("cpuherd run --cpus 0.5 -- true; cpuherd run --force --cpus 1 -- true");
    let mut hungry = enqueue(&lab, "hungry", "--memory 2Gi -- true");
    sh("cpuherd run --memory 64Mi -- true");
    assert_has(&lab.cpuherd("run --memory 2Gi -- true").stderr, &["would overtake 2 jobs"]);
    sh("cpuherd stop hungry");
    assert_eq!(waiting(&lab), ["large"]);
    assert!(!hungry.wait().unwrap().success());
    assert_has(&lab.cpuherd("run --wait --name large -- true").stderr, &["waiting already"]);
    assert_has(&lab.cpuherd("wait large").stderr, &["waits for room"]);
    sh(&format!(
        "kill -STOP {0}; cpuherd run --wait=5s --cpus 1 -- true; kill -CONT {0}",
        large.id()
    ));
    let switches = || try_sh(&format!("grep ctxt /proc/{}/status", large.id())).stdout;
    wait_until("it sleeps through two seconds", || {
        let before = switches();
        sh("sleep 2");
        switches() == before
    });
    lab.start_daemon();
    sh("cpuherd stop blocker");
    assert!(large.wait().unwrap().success());
}
