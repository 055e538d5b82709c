//! Defaults, values and contradictions.

use cpuherd_input::{machine, settings, settings_on};
use cpuherd_model::{CpuPolicy, Machine, Micros, MilliCpu, Settings, Threshold};

const KUBELET: &str = "kind: KubeletConfiguration\n";

fn own(text: &str) -> Settings {
    settings("f", text.as_bytes()).unwrap().settings
}

fn kubelets(text: &str) -> Settings {
    own(&[KUBELET, text].concat())
}

/// Two CPUs online and one offline, with 1Gi.
fn small_machine() -> Machine {
    let text = "cpus: [{cpu: 0}, {cpu: 1}, {cpu: 2, online: false}]\n\
        numa: [{id: 0, memoryBytes: 1073741824}]";
    machine("m", text.as_bytes()).unwrap()
}

#[test]
fn the_kind_decides_the_defaults() {
    for text in ["", "# nothing\n", "{}", "kind: CpuherdConfiguration"] {
        assert_eq!(own(text), Settings::default(), "{text}");
    }
    let zeros = "kind: KubeletConfiguration\nmaxPods: 0\ncpuManagerPolicy: ''\npodPidsLimit: -1";
    let kubeadm = "kind: InitConfiguration\n---\nkind: KubeletConfiguration";
    for text in [KUBELET, r#"{"kubeletconfig": {"memorySwap": {}}}"#, zeros, kubeadm] {
        assert_eq!(own(text), Settings::kubelet_defaults(), "{text}");
    }
}

#[test]
fn the_default_cpu_stays_reserved_until_the_file_reserves_its_own() {
    let cases = [
        ("systemReserved: {memory: 1Gi}", 1000),
        ("systemReserved: {cpu: 500m}", 500),
        ("kubeReserved: {cpu: 2}", 0),
        ("reservedSystemCPUs: 0", 0),
    ];
    for (text, millis) in cases {
        assert_eq!(own(text).system_reserved.cpu(), MilliCpu(millis), "{text}");
    }
    assert!(own("cgroupsPerQOS: false").enforce.is_empty());
}

#[test]
fn any_hard_threshold_drops_the_default_one_unless_it_is_merged() {
    let default = Settings::kubelet_defaults().eviction_memory;
    let cases = [
        ("evictionHard:", default),
        ("evictionHard: {}", None),
        ("evictionHard: {nodefs.available: 5%}", None),
        ("evictionHard: {nodefs.available: 5%}\nmergeDefaultEvictionSettings: true", default),
        ("evictionHard: {memory.available: 0%}\nmergeDefaultEvictionSettings: true", None),
        ("evictionHard: {memory.available: 100%}", None),
        ("evictionHard: {memory.available: 12.5%}", Some(Threshold::Share(0.125))),
    ];
    for (text, expected) in cases {
        assert_eq!(kubelets(text).eviction_memory, expected, "{text}");
    }
}

#[test]
fn values_are_read_in_the_kubelets_spellings() {
    let read = kubelets(
        "cpuManagerPolicy: static\nreservedSystemCPUs: 0-1\ncpuCFSQuota: no\n\
         cpuCFSQuotaPeriod: 0m0.005s\nqosReserved: {memory: 50%}\n\
         cpuManagerPolicyOptions: {full-pcpus-only: '1', align-by-socket: false}",
    );
    assert_eq!((read.cpu_policy, read.reserved_cpus.len()), (CpuPolicy::Static, 2));
    assert_eq!((read.cpu_quota, read.cpu_quota_period), (false, Micros(5000)));
    assert!(read.cpu_options.full_pcpus_only && !read.cpu_options.align_by_socket);
    assert_eq!(read.qos_reserved_memory, Some(50));
}

#[test]
fn a_kubelets_unknown_and_unenforced_keys_are_named_once() {
    let text = format!(
        "{KUBELET}clusterDomain: x\nreservedSystemCpus: '0'\nevictionSoft: {{memory.available: 1Gi}}\n\
         kubeReserved: {{ephemeral-storage: 1Gi}}"
    );
    assert_eq!(
        settings("f", text.as_bytes()).unwrap().notices,
        [
            "f:3: reservedSystemCpus: reservedSystemCpus is unknown, and is ignored; did you mean reservedSystemCPUs?",
            "f: accepted but not enforced: evictionSoft, kubeReserved.ephemeral-storage",
        ]
    );
}

#[test]
fn every_problem_is_reported_at_once_and_none_that_only_follows_from_another() {
    let text = "\
cpuManagerPolicy: Static
maxPod: 3
memoryManagerPolicy: Static
systemReserved: {memory: 512Mi}
reservedMemory: [{numaNode: 0, limits: {memory: 1Mi}}]
reservedSystemCPUs: 1-2
enforceNodeAllocatable: [system-reserved]
";
    let problems = settings_on("f", text.as_bytes(), &small_machine()).unwrap_err().problems;
    let expected = [
        (1, "did you mean static?"),
        (2, "did you mean maxPods?"),
        (5, "add up to 612Mi"),
        (6, "set it to \"1\""),
        (7, "set systemReservedCgroup"),
    ];
    assert_eq!(problems.len(), expected.len(), "{problems:#?}");
    for (problem, (line, remedy)) in problems.iter().zip(expected) {
        assert!(problem.line == Some(line) && problem.remedy.contains(remedy), "{problem:?}");
    }
    let unread = format!("{KUBELET}cpuManagerPolicy: static\nkubeReserved: {{cpu: one}}");
    assert_eq!(settings("f", unread.as_bytes()).unwrap_err().problems.len(), 1);
}

#[test]
fn some_settings_are_wrong_on_every_machine() {
    let enforced = "enforceNodeAllocatable: [kube-reserved]\nkubeReservedCgroup:";
    let cases = [
        ("kind: Config".to_owned(), "kubeconfig"),
        ("systemReserved: {cpu: 0}".into(), "static needs a CPU reservation"),
        (format!("{KUBELET}cgroupsPerQOS: false"), "set enforceNodeAllocatable: []"),
        (format!("{enforced} /"), "the root cgroup"),
        (format!("{enforced} //./"), "the root cgroup"),
        (format!("{enforced} /-.slice"), "the root cgroup"),
        (format!("{enforced} /a/.."), "could lead anywhere"),
        ("enforceNodeAllocatable: [none, pods]".into(), "none cannot stand beside"),
        ("memoryManagerPolicy: Static".into(), "[{numaNode: 0, limits: {memory: 100Mi}}]"),
        (
            "cpuManagerPolicy: none\ncpuManagerPolicyOptions: {align-by-socket: true}".into(),
            "no options",
        ),
        ("cpuManagerPolicyOptions: {full-pcpu-only: true}".into(), "did you mean full-pcpus-only?"),
        ("cpuCFSQuotaPeriod: 100".into(), "from 1ms to 1s"),
        ("reservedSystemCPUs: [0, 1]".into(), "not a YAML list"),
        ("maxPods: 1\n---\nmaxPods: 2".into(), "f:3: a second document"),
    ];
    for (text, expected) in cases {
        let error = settings("f", text.as_bytes()).unwrap_err();
        assert!(error.to_string().contains(expected), "{text}: {error}");
        assert!(error.problems.iter().all(|problem| !problem.depends_on_machine), "{text}");
    }
}

#[test]
fn others_load_and_are_marked_as_the_machines_doing() {
    let memory = |node: u32, rest: &str| {
        format!(
            "memoryManagerPolicy: Static\nreservedMemory: [{{numaNode: {node}, limits: {{memory: 100Mi{rest}}}}}]"
        )
    };
    let cases = [
        ("reservedSystemCPUs: '2'".to_owned(), "the usable CPUs are 0-1"),
        ("kubeReserved: {cpu: 2001m}".into(), "but there are 2"),
        ("systemReserved: {memory: 1000Mi}".into(), "of 1Gi in all"),
        (memory(3, ""), "no NUMA node 3"),
        (memory(0, ", hugepages-2Mi: 2Mi"), "reserve at most 0 there"),
        (memory(0, "") + "\nevictionHard: {memory.available: 25%}", "add up to 256Mi"),
    ];
    for (text, expected) in cases {
        assert!(settings("f", text.as_bytes()).is_ok(), "{text}");
        let problems = settings_on("f", text.as_bytes(), &small_machine()).unwrap_err().problems;
        assert_eq!(problems.len(), 1, "{text}: {problems:?}");
        assert!(
            problems[0].depends_on_machine && problems[0].to_string().contains(expected),
            "{problems:?}"
        );
    }
    assert_eq!(settings_on("f", b"", &small_machine()).unwrap().settings, Settings::default());
}
