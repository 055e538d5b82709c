//! Node Allocatable, the shape of the tree, swap, and `reset`.

use std::path::Path;

use crate::harness::{Driver, Hierarchy, Setup, Test, guest_test};
use crate::lab::{Lab, allowed, assert_has, cpus};
use crate::shell::{read, sh, write};

pub fn tests() -> Vec<Test> {
    vec![
        guest_test!(reserved_cgroups_get_their_limits_and_reset_undoes_them),
        guest_test!(lower_classes_lose_what_higher_ones_request),
        guest_test!(without_qos_cgroups_the_tree_is_flat),
        guest_test!(limited_swap_is_for_burstable_containers)
            .on(&[Hierarchy::V2])
            .with(&[Driver::Systemd]),
    ]
}

fn total(key: &str) -> u64 {
    sh(&format!("sed -n 's/^{key}: *\\([0-9]*\\) kB/\\1/p' /proc/meminfo")).parse::<u64>().unwrap()
        * 1024
}

fn reserved_cgroups_get_their_limits_and_reset_undoes_them(setup: Setup) {
    let settings = |system: &str, kube: &str| {
        format!(
            "systemReserved: {{cpu: 500m, memory: 1Gi, pid: '900'}}\nkubeReserved: {{cpu: 250m, memory: 512Mi}}\n\
             systemReservedCgroup: /host.slice\nkubeReservedCgroup: /agents.slice\n\
             enforceNodeAllocatable: [pods, {system}, {kube}]"
        )
    };
    let lab = Lab::with_settings(setup, &settings("system-reserved", "kube-reserved-compressible"));
    assert_has(&lab.cpuherd("run -- true").stderr, &["does not exist: /host.slice, /agents.slice"]);
    lab.assert_nothing_is_left();
    lab.afterwards(
        "systemctl stop host.slice agents.slice; systemctl revert host.slice agents.slice",
    );
    sh(
        "systemctl set-property --runtime host.slice TasksMax=2000 CPUWeight=200; systemctl start host.slice agents.slice",
    );
    let (host, agents) = (Path::new("/host.slice"), Path::new("/agents.slice"));
    let files = [
        lab.weight(host),
        lab.memory_limit(host),
        lab.control(host, "pids.max"),
        lab.weight(agents),
        lab.memory_limit(agents),
    ];
    let values = || files.each_ref().map(read);
    let before = values();
    let (half, quarter, unlimited) =
        (lab.by_version("512", "20"), lab.by_version("256", "10"), before[1].as_str());

    let pinned = lab.start("db", "--cpus 2 --memory 64Mi");
    let top = lab.cgroup("db").ancestors().nth(2).unwrap().to_owned();
    assert_eq!(read(lab.memory_limit(&top)), (total("MemTotal") - (1536 << 20)).to_string());
    sh("systemctl daemon-reload");
    assert_eq!(values(), [half, "1073741824", "900", quarter, unlimited]);

    lab.configure(&settings("system-reserved-compressible", "kube-reserved"));
    sh("cpuherd reload");
    assert_eq!(values(), [half, unlimited, "2000", quarter, "536870912"]);

    // What someone else sets meanwhile is theirs.
    sh("systemctl set-property --runtime agents.slice MemoryMax=700M");
    let in_force = values();
    assert_has(&sh("cpuherd reset"), &["db/main moves from CPU", "host.slice/cpu.", "Add --yes"]);
    assert_eq!((values(), allowed(pinned).len()), (in_force, 2));
    sh("cpuherd reset --yes");
    assert_eq!(values()[..4], before[..4]);
    assert_eq!(values()[4], (700 << 20).to_string());
    let saved = sh("ls /run/systemd/system.control/{host,agents}.slice.d | xargs");
    assert!(
        saved.ends_with("host.slice.d: 50-CPUWeight.conf 50-TasksMax.conf") || !lab.is_v2(),
        "{saved}"
    );
    assert_eq!(saved.matches("50-CPUWeight.conf").count(), 1, "{saved}");
    assert_eq!(allowed(pinned), cpus("0-7"));
    assert_eq!(read(lab.memory_limit(&lab.cgroup("db"))), "67108864");
}

fn lower_classes_lose_what_higher_ones_request(setup: Setup) {
    let lab = Lab::with_settings(setup, "qosReserved: {memory: 50%}");
    lab.start("guaranteed", "--cpus 1 --memory 1Gi");
    lab.start("burstable", "--memory 512Mi");
    lab.start("besteffort", "");
    let limit = |workload| {
        read(lab.memory_limit(lab.cgroup(workload).ancestors().nth(2).unwrap()))
            .parse::<u64>()
            .unwrap()
    };
    assert_eq!(total("MemTotal") - limit("burstable"), 512 << 20);
    assert_eq!(total("MemTotal") - limit("besteffort"), 768 << 20);
    sh("cpuherd stop guaranteed");
    assert_eq!(limit("burstable"), total("MemTotal"));
}

fn without_qos_cgroups_the_tree_is_flat(setup: Setup) {
    let lab =
        Lab::with_settings(setup, "cgroupsPerQOS: false\nsystemReserved: {cpu: '1', memory: 1Gi}");
    let shared = lab.start("shared", "");
    lab.start("pinned", "--cpuset 4-5");
    let top = |workload| lab.cgroup(workload).ancestors().nth(2).unwrap().to_owned();
    assert_eq!((top("shared").parent(), top("shared")), (Some(Path::new("/")), top("pinned")));
    assert_eq!(
        read(lab.memory_limit(&top("shared"))),
        lab.by_version("9223372036854771712", "max")
    );
    assert_eq!(allowed(shared), cpus("0-3,6-7"));
}

fn limited_swap_is_for_burstable_containers(setup: Setup) {
    let lab = Lab::with_settings(setup, "memorySwap: {swapBehavior: LimitedSwap}");
    lab.afterwards("swapoff /swap; rm /swap");
    sh("fallocate -l 256M /swap; chmod 600 /swap; mkswap -q /swap; swapon /swap");
    write("/tmp/burstable.yaml", &read("data/observed/pods/burstable-no-limits.yaml"));
    lab.start("burstable", "-f /tmp/burstable.yaml");
    lab.start("guaranteed", "--cpus 1 --memory 64Mi");
    let swap = |workload| {
        read(lab.control(&lab.cgroup(workload), "memory.swap.max")).parse::<u64>().unwrap()
    };
    let share = (32 << 20) * total("SwapTotal") / total("MemTotal");
    assert_eq!((swap("burstable"), swap("guaranteed")), (share - share % 4096, 0));
}
