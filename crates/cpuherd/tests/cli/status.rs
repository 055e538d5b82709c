//! `status` on a node whose kubelet does the pinning.

use std::fs;

use serde_json::{Value, json};

use crate::cpuherd;
use crate::node::{CHECKPOINT, CPU_FILE, Node, PINNED, SETTINGS, SHARED};

/// With its cgroups mounted, so that cpuherd's own, empty, ledger can be read too.
fn node() -> Node {
    let node = Node::healthy();
    node.put("proc/1/mountinfo", "1 0 0:2 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw")
        .put("proc/stat", "cpu2 1 0 1 9 0 0 0 0")
        .put("proc/interrupts", " CPU2\nLOC: 5 Local timer interrupts");
    node
}

/// The pool, the reserved CPUs, and each pin as `POD/CONTAINER CPUS`.
fn summary(status: &Value) -> Value {
    let pins = status["workloads"].as_array().unwrap().iter().flat_map(|pod| {
        let containers = pod["containers"].as_object().unwrap().iter();
        containers.filter(|(_, one)| one["exclusive"] == true).map(|(name, one)| {
            format!("{}/{name} {}", pod["name"].as_str().unwrap(), one["cpus"].as_str().unwrap())
        })
    });
    json!([status["sharedCPUs"], status["reservedCPUs"], pins.collect::<Vec<_>>()])
}

#[test]
fn the_kubelets_pins_pool_and_reserved_cpus_are_shown_in_every_form() {
    for node in [node(), Node::healthy()] {
        node.settings("cpuManagerPolicy: static\nreservedSystemCPUs: 0-1");
        let expected = json!(["0-1,4-7", "0-1", ["shop/db/main 2-3"]]);
        assert_eq!(summary(&node.json("status")), expected);
        let text = node.run("status", "").stdout;
        for words in ["0:r 1:r 2:A 3:A 4:.", "exclusive: 2-3", "pool: 0-1,4-7", "A  shop/db"] {
            assert!(text.contains(words), "{words}:\n{text}");
        }

        let file = node.path("node.tar.gz");
        assert_eq!(node.run(&format!("snapshot {}", file.display()), "").status, 0);
        let saved = cpuherd(&["status", "-ojson", "--root", file.to_str().unwrap()], "");
        assert_eq!(summary(&saved.json()), expected);
    }
    let map = node().run("status --watch --count 1 --interval 100ms", "").stdout;
    assert!(map.contains("0:r_  1:._  2:A_  3:A_  4:._") && map.contains("shop/db"), "{map}");
}

#[test]
fn the_cpusets_stand_in_for_a_checkpoint_that_is_lost_or_damaged() {
    let expected = json!(["0-1,4-7", "0", ["shop/db/main 2-3"]]);
    let node = node();
    for damaged in ["", &CHECKPOINT.replace("2-3", "6-7"), &CHECKPOINT[..50]] {
        node.put(CPU_FILE, damaged);
        assert_eq!(summary(&node.json("status")), expected, "{damaged:?}");
    }
    fs::remove_file(node.path(CPU_FILE)).unwrap();
    assert_eq!(summary(&node.json("status")), expected);
}

#[test]
fn what_nothing_tells_is_not_known() {
    let node = node();
    node.put(CPU_FILE, "");
    fs::remove_dir_all(node.path(SHARED)).unwrap();
    fs::remove_file(node.path(SETTINGS)).unwrap();
    assert_eq!(summary(&node.json("status")), json!([null, null, ["shop/db/main 2-3"]]));
    let text = node.run("status", "").stdout;
    for words in ["1:? 2:A", "shared pool: not known", "reserved: not known"] {
        assert!(text.contains(words), "{words}:\n{text}");
    }

    let bare = Node::empty();
    bare.put("sys/devices/system/cpu/online", "0-3").put("proc/meminfo", "MemTotal: 4000 kB");
    assert_eq!(summary(&bare.json("status")), json!([null, null, []]));
    assert!(!bare.run("status", "").stdout.contains("No workload"));
}

#[test]
fn under_the_none_policy_every_cpu_is_shared_and_none_is_reserved() {
    let node = node();
    node.settings("cpuManagerPolicy: none")
        .put(CPU_FILE, r#"{"policyName":"none","defaultCpuSet":"","checksum":1353318690}"#);
    for cgroup in [PINNED, SHARED] {
        node.put(&format!("{cgroup}/cpuset.cpus"), "0-7");
    }
    node.put(&format!("{PINNED}/cpu.max"), "200000 100000");
    let status = node.json("status");
    assert_eq!(summary(&status), json!(["0-7", "", []]));
    assert_eq!(status["workloads"][0]["containers"]["main"]["pinning"], "policy-none");
}

#[test]
fn where_the_node_is_not_as_the_map_suggests_a_note_says_so() {
    type Change = fn(&Node);
    let notes = |node: &Node| node.json("status")["notes"].to_string();
    let cases: [(Change, &str); 4] = [
        (
            |node| _ = node.settings("cpuManagerPolicy: static\nreservedSystemCPUs: 0-2"),
            "reserve the pinned CPU 2",
        ),
        (
            |node| _ = node.put(&format!("{SHARED}/cpuset.cpus"), "0-7"),
            "shop/web/main also runs on the pinned CPUs 2-3",
        ),
        (
            |node| _ = node.put(&format!("{PINNED}/cpuset.cpus"), "0-7"),
            "shop/db/main was given CPUs 2-3, but runs on CPUs 0-7",
        ),
        (
            |node| fs::remove_dir_all(node.path(PINNED)).unwrap(),
            "is not running, and the kubelet keeps CPUs 2-3",
        ),
    ];
    for (change, words) in cases {
        let node = node();
        assert!(!notes(&node).contains(words));
        change(&node);
        assert!(notes(&node).contains(words), "{words}: {}", notes(&node));
        assert_eq!(node.json("status")["sharedCPUs"], "0-1,4-7");
    }
}
