//! The daemon beside a runtime that keeps containers from it, which no real one does on demand.

use std::os::unix::net::UnixListener;
use std::process::Command;

use cpuherd_fixtures::nri::{Proto, Runtime, container, frame, pod, resources};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::harness::{Driver, Hierarchy, Setup, Test, guest_test};
use crate::lab::{Lab, allowed, cpus, set_online};
use crate::shell::{sh, wait_until};

const SOCKET: &str = "/tmp/nri.sock";

pub fn tests() -> Vec<Test> {
    let test = guest_test!(containers_are_found_and_their_specs_corrected);
    vec![test.on(&[Hierarchy::V2]).with(&[Driver::Cgroupfs]).long()]
}

/// Guaranteed pods of one container with one CPU, which has the pod's name for its id.
struct Silent {
    listener: UnixListener,
    pods: Vec<&'static str>,
}

impl Silent {
    fn start(&mut self, name: &'static str) -> u32 {
        self.pods.push(name);
        let script = format!(
            "cd /sys/fs/cgroup; mkdir -p kubepods/pod{name}/{name}
             echo +cpuset +cpu | tee {{.,kubepods,kubepods/pod{name}}}/cgroup.subtree_control >/dev/null
             sleep 9999 &>/dev/null & echo $! | tee kubepods/pod{name}/{name}/cgroup.procs"
        );
        sh(&script).parse().unwrap()
    }

    /// Synchronizes the next connection, and gives the updates of its reply.
    #[track_caller]
    fn accept(&self, plugin: &str) -> (Runtime, Vec<Proto>) {
        let asked = resources(1000, 1 << 26, "");
        let sandbox = |name: &&str| pod(name, &format!("/kubepods/pod{name}"), &asked);
        let pods: Vec<_> = self.pods.iter().map(sandbox).collect();
        let containers: Vec<_> =
            self.pods.iter().map(|name| container(name, name, "main", &asked)).collect();
        wait_until("the daemon connects", || {
            let mut waiting = [PollFd::new(&self.listener, PollFlags::IN)];
            poll(&mut waiting, Some(&Timespec::default())) == Ok(1)
        });
        let mut runtime = Runtime::accept(&self.listener);
        assert_eq!(runtime.plugin(), plugin);
        runtime.configure();
        let updates = runtime.synchronize(&pods, &containers, 1);
        (runtime, updates)
    }

    /// Answers a resync, and gives each update in it as `ID=CPUS`.
    #[track_caller]
    fn census(&self) -> Vec<String> {
        let (runtime, updates) = self.accept("cpuherd-census");
        runtime.await_hang_up();
        updates
            .iter()
            .map(|one| format!("{}={}", one.text(1), one.at(&[2, 1, 2]).text(6)))
            .collect()
    }
}

fn containers_are_found_and_their_specs_corrected(setup: Setup) {
    let lab = Lab::new(setup);
    lab.afterwards(&format!(
        "pkill -fx 'cpuherd daemon --nri .*'; pidwait -x cpuherd; cpuherd reset --yes; rm {SOCKET}
         cd /sys/fs/cgroup; echo 1 >kubepods/cgroup.kill; sleep 1; rmdir kubepods/pod*/*/ kubepods/*/ kubepods
         cpuherd status"
    ));
    let mut silent = Silent { listener: UnixListener::bind(SOCKET).unwrap(), pods: Vec::new() };
    let mut daemon =
        Command::new("cpuherd").args(["daemon", "--nri", "--nri-socket", SOCKET]).spawn().unwrap();

    // One is created while the plugin synchronizes, and is in neither the list nor an event.
    let (mut connection, _) = silent.accept("cpuherd");
    let early = silent.start("early");
    assert_eq!(silent.census(), [""; 0]);
    assert_eq!(silent.census(), ["early=1"]);
    assert_eq!(allowed(early), cpus("1"));

    // Nothing but its cgroup tells of this one.
    let late = silent.start("late");
    assert_eq!(silent.census(), [""; 0]);
    assert_eq!(silent.census(), ["late=2"]);
    assert_eq!(allowed(late), cpus("2"));

    set_online(2, false);
    assert_eq!(silent.census(), ["late=3"]);

    connection.send(&frame(1, &[0xff; 20]));
    connection.await_hang_up();
    let _connection = silent.accept("cpuherd");
    assert_eq!(silent.census(), ["early=1", "late=3"]);
    assert_eq!([allowed(early), allowed(late)], ["1", "3"].map(cpus));

    // Its end is not announced either.
    let pool = || cpus(&sh("cat /sys/fs/cgroup/kubepods/besteffort/cpuset.cpus"));
    sh("mkdir /sys/fs/cgroup/kubepods/besteffort");
    wait_until("the pool is set", || pool() == cpus("0,4-7"));
    sh(&format!("kill {early}"));
    wait_until("the pool borrows its CPU", || pool() == cpus("0-1,4-7"));

    sh(&format!("kill {}", daemon.id()));
    assert!(daemon.wait().unwrap().success());
    set_online(2, true);
    sh("cpuherd reset --yes");
    assert_eq!(allowed(late), cpus("0-7"));
}
