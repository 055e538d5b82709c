//! Local memory with no settings file, and protection from other people's reclaim.

use std::collections::BTreeMap;
use std::path::Path;

use crate::harness::{Driver, Hierarchy, Setup, Test, guest_test};
use crate::isolation::host::service;
use crate::lab::{Lab, allowed, assert_has, cpus};
use crate::shell::{read, sh, try_sh, wait_until, write};

pub fn tests() -> Vec<Test> {
    let systemd = |test: Test| test.with(&[Driver::Systemd]);
    vec![
        systemd(guest_test!(pages_are_local_unless_they_are_interleaved)).core(),
        systemd(guest_test!(a_full_node_is_avoided_and_never_costs_a_bound_workload_its_life)),
        systemd(guest_test!(pin_goes_where_the_memory_is_or_moves_it)),
        systemd(guest_test!(a_pinned_workload_keeps_its_page_cache_beside_a_thrashing_neighbour))
            .on(&[Hierarchy::V2])
            .long(),
        systemd(guest_test!(protection_that_a_shared_workload_borrows_causes_no_oom_kill))
            .on(&[Hierarchy::V2])
            .long(),
        guest_test!(memory_qos_has_the_kubelets_values).on(&[Hierarchy::V2]),
    ]
}

/// A command whose `dd` holds so many MiB.
fn holding(mebibytes: u32) -> String {
    format!("sh -c 'dd if=/dev/zero bs={mebibytes}M count=1 iflag=fullblock | sleep 9999'")
}

/// The MiB on each node of the buffer of the `dd` below `parent`, once it has all `mebibytes`.
#[track_caller]
fn buffer(parent: u32, mebibytes: u32) -> BTreeMap<String, u32> {
    let mut nodes = BTreeMap::new();
    wait_until("dd has its memory", || {
        let maps = try_sh(&format!("grep -h anon= /proc/$(pgrep -P {parent} dd)/numa_maps")).stdout;
        let mut pages = BTreeMap::<String, u32>::new();
        for (node, count) in
            maps.split_whitespace().filter_map(|it| it.strip_prefix('N')?.split_once('='))
        {
            *pages.entry(node.to_owned()).or_default() += count.parse::<u32>().unwrap();
        }
        nodes = pages
            .into_iter()
            .map(|(node, pages)| (node, pages / 256))
            .filter(|it| it.1 > 1)
            .collect();
        nodes.values().sum::<u32>() + 2 >= mebibytes
    });
    nodes
}

#[track_caller]
fn nodes_of(parent: u32, mebibytes: u32) -> String {
    buffer(parent, mebibytes).into_keys().collect::<Vec<_>>().join(",")
}

fn without_settings(setup: Setup) -> Lab {
    let lab = Lab::new(setup);
    sh("rm -r /etc/cpuherd");
    lab
}

fn pages_are_local_unless_they_are_interleaved(setup: Setup) {
    let lab = without_settings(setup);
    for node in ["0", "1"] {
        let name = format!("on-{node}");
        let pid = lab.start_command(
            &name,
            &format!("--cpus 1 --memory 128Mi --node {node}"),
            &holding(64),
        );
        assert_eq!(nodes_of(pid, 64), node);
        assert_eq!(lab.container(&name)["mems"], node);
    }
    let spread = lab.start_command("spread", "--cpus 1 --memory 128Mi --interleave", &holding(64));
    let halves = buffer(spread, 64);
    assert!(
        halves.len() == 2 && halves.values().all(|half| (24..=40).contains(half)),
        "{halves:?}"
    );

    let large =
        sh("cpuherd run --cpus 1 --memory 2500Mi -- grep Mems_allowed_list /proc/self/status 2>&1");
    assert_has(&large, &["may use 2.4Gi of memory", "some may be remote", "\t0-1"]);
    sh("cpuherd resize on-1 --memory 2500Mi");
    assert_eq!(lab.container("on-1")["mems"], "0-1");
    let refused = lab.cpuherd("run --cpus 3 --node 0 -- true");
    assert_has(&refused.stderr, &["on NUMA node 0, only 2 are free"]);
}

fn a_full_node_is_avoided_and_never_costs_a_bound_workload_its_life(setup: Setup) {
    let lab = without_settings(setup);
    let fill = |name, node| {
        let hog = service(&lab, name, "", &format!("numactl --membind {node} {}", holding(1300)));
        buffer(hog, 1300);
    };
    let kills = || sh("grep oom_kill /proc/vmstat");
    let before = kills();
    fill("hog", 0);
    write("/tmp/later", &format!("kill -STOP $$; exec {}", holding(900)));
    for is_run_killed in [false, true] {
        let pid = lab.start_command("db", "--cpus 1 --memory 1000Mi", "sh /tmp/later");
        assert_eq!((allowed(pid), &lab.container("db")["mems"]), (cpus("4"), &"1".into()));
        if is_run_killed {
            sh(&format!("kill -9 $(ps -o ppid= -p {pid})"));
        }
        sh("systemctl stop hog");
        fill("hog", 1);
        sh(&format!("kill -CONT {pid}"));
        assert_eq!(nodes_of(pid, 900), "0,1");
        assert_eq!(
            read("/var/log/cpuherd/db.log").contains("can no longer supply"),
            !is_run_killed
        );
        sh("cpuherd stop db; systemctl stop hog");
        fill("hog", 0);
    }
    assert_eq!(kills(), before);
}

fn pin_goes_where_the_memory_is_or_moves_it(setup: Setup) {
    let lab = without_settings(setup);
    lab.afterwards("cpuherd reset --yes");
    let pid = service(&lab, "cache", "", &format!("numactl --preferred 1 {}", holding(64)));
    assert_eq!(nodes_of(pid, 64), "1");
    assert_has(&sh("cpuherd pin --unit cache --cpus 2"), &["gets CPUs 4-5"]);
    let away = lab.cpuherd("pin --unit cache --cpus 2 --node 0");
    assert_has(&away.stderr, &["of memory on NUMA node 1", "--move-memory"]);
    sh("cpuherd pin --unit cache --cpus 2 --node 0 --move-memory");
    assert_eq!((allowed(pid), &*nodes_of(pid, 64)), (cpus("2-3"), "0"));
    sh("cpuherd unpin --unit cache");

    let dd = sh(&format!("pgrep -P {pid} dd"));
    sh(&format!("cpuherd pin --pid {dd} --cpus 1 --node 1 --move-memory"));
    assert_eq!(nodes_of(pid, 64), "1");
    let again = sh(&format!("cpuherd unpin --pid {dd}; cpuherd pin --pid {dd} --cpus 1"));
    assert_has(&again, &["gets CPU 4"]);
}

/// In MiB.
fn page_cache_in(cgroup: &Path) -> u64 {
    let statistics = read(cgroup.join("memory.stat"));
    let bytes = statistics.lines().find_map(|line| line.strip_prefix("file ")).unwrap();
    bytes.parse::<u64>().unwrap() >> 20
}

fn page_cache(lab: &Lab, name: &str) -> u64 {
    page_cache_in(&lab.control(&lab.cgroup(name), "memory.stat").with_file_name(""))
}

fn a_pinned_workload_keeps_its_page_cache_beside_a_thrashing_neighbour(setup: Setup) {
    let lab = without_settings(setup);
    lab.afterwards("rm /var/tmp/{pinned,plain,large}");
    sh("cd /var/tmp; truncate -s 100M pinned plain; truncate -s 6G large");
    let cached = |name| page_cache(&lab, name);
    let command = "sh -c 'cat /var/tmp/pinned >/dev/null; sleep 9999'";
    lab.start_command("pinned", "--cpus 1 --memory 256Mi", command);
    service(&lab, "plain", "", "sh -c 'cat /var/tmp/plain >/dev/null; sleep 9999'");
    let unprotected = || page_cache_in(Path::new("/sys/fs/cgroup/system.slice/plain.service"));
    wait_until("both have read their files", || cached("pinned").min(unprotected()) >= 100);
    sh(
        "for node in 0 1; do numactl --membind $node dd if=/var/tmp/large of=/dev/null bs=1M count=3000 skip=$((node * 3000)); done",
    );
    assert!(cached("pinned") >= 100, "{} MiB are left", cached("pinned"));
    // The kernel may take the neighbour's own cache first. This takes all that is not protected.
    sh("echo 4G >/sys/fs/cgroup/memory.reclaim || true");
    assert!(cached("pinned") >= 100, "{} MiB are left", cached("pinned"));
    assert!(unprotected() < 50, "{} MiB were never reclaimed", unprotected());

    // The protection costs nobody their life: this fits only if the cache gives way.
    let kills = sh("grep oom_kill /proc/vmstat");
    let reading = "sh -c 'head -c 900M /var/tmp/large >/dev/null; sleep 9999'";
    sh("echo 1 >/proc/sys/vm/drop_caches");
    lab.start_command("reader", "--cpus 1 --memory 1000Mi --node 1", reading);
    wait_until("it has read its file", || cached("reader") >= 900);
    assert_eq!(read(lab.control(&lab.cgroup("reader"), "memory.min")), "1048576000");
    buffer(service(&lab, "hog", "", &format!("numactl --membind 1 {}", holding(1300))), 1300);
    assert_has(&read("/var/log/cpuherd/reader.log"), &["memory is scarce"]);
    assert_eq!(sh("grep oom_kill /proc/vmstat"), kills);
}

fn protection_that_a_shared_workload_borrows_causes_no_oom_kill(setup: Setup) {
    const LRU_GEN: &str = "/sys/kernel/mm/lru_gen/enabled";
    let lab = without_settings(setup);
    assert_has(&sh("grep cgroup2 /proc/mounts"), &["memory_recursiveprot"]);
    // The multi-generational LRU sees borrowed protection only after kswapd has run.
    lab.afterwards(&format!("rm /var/tmp/large; echo {} >{LRU_GEN}", read(LRU_GEN)));
    write(LRU_GEN, "n");
    sh("truncate -s 900M /var/tmp/large; echo 1 >/proc/sys/vm/drop_caches");
    let kills = sh("grep oom_kill /proc/vmstat");
    lab.start("idle", "--cpus 1 --memory 1000Mi --node 1");
    let reading = "sh -c 'numactl --membind 1 cat /var/tmp/large >/dev/null; sleep 9999'";
    lab.start_command("shared", "", reading);
    wait_until("it has read its file", || page_cache(&lab, "shared") >= 900);
    sh("echo 4G >/sys/fs/cgroup/memory.reclaim || true");
    assert!(page_cache(&lab, "shared") > 800, "it borrows no protection");
    buffer(service(&lab, "hog", "", &format!("numactl --membind 1 {}", holding(1300))), 1300);
    assert_has(&read("/var/log/cpuherd/idle.log"), &["memory is scarce"]);
    assert_eq!(sh("grep oom_kill /proc/vmstat"), kills);
}

fn memory_qos_has_the_kubelets_values(setup: Setup) {
    let lab = Lab::with_settings(
        setup,
        "memoryThrottlingFactor: 0.5\nmemoryReservationPolicy: TieredReservation",
    );
    let resources = "{requests: {memory: 64Mi}, limits: {memory: 128Mi}}";
    let spec = format!("{{containers: [{{name: main, resources: {resources}}}]}}");
    write(
        "/tmp/web.yaml",
        &format!("apiVersion: v1\nkind: Pod\nmetadata: {{name: web}}\nspec: {spec}\n"),
    );
    lab.start("web", "-f /tmp/web.yaml");
    lab.start("db", "--cpus 1 --memory 32Mi");
    // Each is `memory.min`, `memory.low` and `memory.high` in MiB, from the container up to the top.
    let values = |name| {
        let cgroup = lab.cgroup(name);
        let of = |level| {
            ["memory.min", "memory.low", "memory.high"].map(|file| {
                read(lab.control(level, file))
                    .parse::<u64>()
                    .map_or("max".to_owned(), |it| (it >> 20).to_string())
            })
        };
        let levels = cgroup.ancestors().filter(|level| level.parent().is_some());
        levels.map(|level| of(level).join(" ")).collect::<Vec<_>>()
    };
    sh("systemctl daemon-reload");
    assert_eq!(values("web"), ["0 64 96", "0 64 max", "0 64 max", "96 64 max"]);
    assert_eq!(values("db"), ["32 0 max", "32 0 max", "96 64 max"]);
    lab.configure("");
    sh("cpuherd reload");
    assert_eq!(values("web"), ["0 0 max", "0 0 max", "0 0 max", "0 32 max"]);
    assert_eq!(values("db"), ["0 32 max"; 3]);
}
