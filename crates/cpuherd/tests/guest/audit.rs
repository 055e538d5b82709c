//! Each kind of noise is planted beside a workload. `audit` names it, and stops once it is gone.
//!
//! An emulated machine has noise of its own, so no test asks for a figure. Each audits again until
//! the planted noise is named, or no longer is.

use std::path::PathBuf;

use cpuherd_model::{CpuId, CpuSet};
use serde_json::Value;

use crate::harness::{Driver, Hierarchy, Setup, Test, guest_test};
use crate::lab::{Lab, allowed, assert_has, cpus};
use crate::shell::{read, sh, try_sh, wait_until, write};

/// One core and half of another, on node 1.
const HELD: &str = "4-6";
const SIBLING: u32 = 7;
/// What a workload inherits: all but the last of its CPUs.
const INHERITED: &str = "0-5";
const SPIN: &str = "while :; do :; done";
const MOST_AUDITS: usize = 20;

pub fn tests() -> Vec<Test> {
    let systemd = |test: Test| test.with(&[Driver::Systemd]);
    vec![
        systemd(guest_test!(each_noise_is_named_beside_cpuherd)).core(),
        systemd(guest_test!(cpus_that_the_host_has_left_are_quiet)).on(&[Hierarchy::V2]),
        systemd(guest_test!(an_irq_is_called_movable_only_if_the_kernel_lets_it_move)),
        systemd(guest_test!(the_daemon_exports_what_audit_finds)),
        systemd(guest_test!(the_watch_gives_the_terminal_back)),
        systemd(guest_test!(jitter_shows_a_rival_and_keeps_off_held_cores)),
        systemd(guest_test!(each_noise_is_named_beside_a_static_kubelet))
            .on(&[Hierarchy::V2])
            .long(),
    ]
}

fn each_noise_is_named_beside_cpuherd(setup: Setup) {
    let lab = Lab::new(setup);
    let command = format!("taskset -c {INHERITED} sleep 9999");
    let pid = lab.start_command("db", &format!("--cpuset {HELD} --isolate workloads"), &command);
    let stage = Stage { lab: &lab, holder: "db", cgroup: lab.cgroup("db"), pid };
    stage.plant_each_noise();
}

fn each_noise_is_named_beside_a_static_kubelet(setup: Setup) {
    let lab = Lab::new(setup);
    let settings = "cpuManagerPolicy: static\nreservedSystemCPUs: 0-3";
    let kind = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration";
    write("/tmp/static.yaml", &format!("{kind}\n{settings}\n"));
    let main =
        "name: main, image: 'localhost/busybox:lab', resources: {limits: {cpu: 3, memory: 256M}}";
    let spec = format!("{{hostNetwork: true, containers: [{{{main}}}]}}");
    write(
        "/tmp/db.yaml",
        &format!("apiVersion: v1\nkind: Pod\nmetadata: {{name: db}}\nspec: {spec}\n"),
    );
    lab.afterwards("node down");
    // runc 1.1 hands the runtime's affinity down to its containers.
    sh(&format!(
        "node up /tmp/static.yaml; taskset -apc {INHERITED} $(pidof containerd); node pod /tmp/db.yaml"
    ));
    let drawn = ["exclusive: 4-6", "shared pool: 0-3,7", "reserved: 0-3", "A  default/db-lab"];
    assert_has(&sh("cpuherd status"), &drawn);
    let folder = sh("node cgroup db main");
    let pid = read(format!("{folder}/cgroup.procs")).parse().unwrap();
    let cgroup = folder.strip_prefix("/sys/fs/cgroup").unwrap().into();
    Stage { lab: &lab, holder: "default/db-lab/main", cgroup, pid }.plant_each_noise();
}

fn cpus_that_the_host_has_left_are_quiet(setup: Setup) {
    let lab = Lab::new(setup);
    lab.start("db", "--cpuset 6-7 --isolate workloads");
    let exposed = audit("db");
    assert!(
        lines(&exposed, "foreign-threads-allowed").contains("/init.scope: systemd"),
        "{exposed:#}"
    );

    let confine = |list| {
        format!(
            "for unit in system.slice init.scope; do systemctl set-property --runtime $unit AllowedCPUs={list}; done"
        )
    };
    lab.afterwards(&format!("{}; systemctl revert system.slice init.scope", confine("0-7")));
    sh(&confine("0-5"));
    audit_until("db", "nothing is wrong", |report| report["verdict"] == "quiet");
    let is_brief = |_| {
        let text = sh("cpuherd audit --duration 0.5 || true");
        println!("{text}");
        text.contains("CPUs 6-7 were quiet.") && text.lines().count() <= 4
    };
    assert!((0..MOST_AUDITS).any(is_brief));
}

fn an_irq_is_called_movable_only_if_the_kernel_lets_it_move(_: Setup) {
    let reports = ["0-1", "2-3", "4-5", "6-7"].map(|list| audit(&format!("--cpus {list}")));
    for (code, is_movable) in [("irqs-routed", true), ("irqs-managed", false)] {
        let said: String = reports.iter().map(|report| lines(report, code)).collect();
        let irqs: Vec<_> =
            said.lines().filter_map(|line| line.strip_prefix("IRQ ")?.split(' ').next()).collect();
        assert!(!irqs.is_empty(), "no {code} in {reports:#?}");
        // Until Linux 6.12 nothing but a write tells that the system timer stays where it is.
        for irq in irqs.into_iter().filter(|&irq| irq != "0") {
            let file = format!("/proc/irq/{irq}/smp_affinity_list");
            assert_eq!(std::fs::write(&file, read(&file)).is_ok(), is_movable, "{irq} in {said}");
        }
    }
}

fn jitter_shows_a_rival_and_keeps_off_held_cores(setup: Setup) {
    let lab = Lab::new(setup);
    lab.start("db", "--cpuset 6 --isolate workloads");
    for cpu in [6, 7] {
        let refused = lab.cpuherd(&format!("audit --jitter --cpus {cpu}"));
        assert_eq!(refused.status, Some(2), "{refused:?}");
        assert_has(&refused.stderr, &["db holds CPU 6", "--even-if-held"]);
    }
    let spun = |flags: &str| audit(&format!("--jitter {flags}"))["jitter"][0].clone();
    assert_eq!(spun("--cpus 6 --even-if-held")["cpu"], 6);
    assert_eq!(spun("")["cpu"], 4);

    let _rival = Planted::daemon("rival", 4, SPIN);
    let jitter = spun("--cpus 4");
    let (lost, longest) = (jitter["lost"].as_f64(), jitter["longestNanos"].as_u64());
    assert!(lost > Some(0.25) && longest > Some(500_000), "{jitter:#}");
}

fn the_daemon_exports_what_audit_finds(setup: Setup) {
    const ADDRESS: &str = "127.0.0.1:9773";
    let lab = Lab::new(setup);
    lab.start("db", "--cpuset 6 --isolate workloads");
    let _daemon =
        Planted::daemon("exporter", 0, &format!("exec cpuherd daemon --listen {ADDRESS}"));
    let _noise = Planted::daemon("noisy", 6, SPIN);
    wait_until("the daemon exports the noise", || {
        let page = try_sh(&format!("sleep 1; curl -sf {ADDRESS}/metrics")).stdout;
        let value = |series: &str| {
            let series = format!("cpuherd_audit_{series} ");
            page.lines().find_map(|line| line.strip_prefix(&series)?.parse::<f64>().ok())
        };
        assert_ne!(value("failed"), Some(1.0), "{page}");
        println!("a sample took {:?} s", value("sample_seconds"));
        let series = [
            r#"verdict{holder="db",verdict="noisy"}"#,
            r#"harm_ratio{holder="db",code="foreign-threads-ran"}"#,
            r#"foreign_ratio{holder="db",cpu="6"}"#,
        ];
        series.into_iter().all(|series| value(series) > Some(0.25))
    });
}

fn the_watch_gives_the_terminal_back(_: Setup) {
    let session = "stty -g; sh -c 'echo \\$\\$ >/tmp/watch; exec cpuherd status --watch'; echo status \\$?; stty -g";
    for (ending, status) in [("printf q", 0), ("kill $(</tmp/watch)", 143)] {
        let shown = sh(&format!(
            "rm -f /tmp/screen; await() {{ timeout 60 sh -c \"until grep -qs '$1' /tmp/screen; do sleep 0.1; done\"; }}
             {{ await 'q quit'; {ending}; await 'status [0-9]'; }} |
                 TERM=xterm timeout 120 script -qc \"{session}\" /dev/null >/tmp/screen
             cat /tmp/screen"
        ));
        let (before, rest) = shown.split_once("\x1b[?1049h").unwrap();
        let (_, after) = rest.split_once("\x1b[?25h\x1b[?1049l").unwrap();
        assert_has(after, &[&format!("status {status}"), before.trim()]);
        assert!(before.contains(':'), "{shown:?}");
    }
}

/// A workload on [`HELD`], whoever gave it those CPUs.
struct Stage<'a> {
    lab: &'a Lab,
    holder: &'static str,
    cgroup: PathBuf,
    pid: u32,
}

impl Stage<'_> {
    fn plant_each_noise(&self) {
        self.inherited_affinity();
        self.host_daemon();
        self.busy_sibling();
        self.irq();
        self.quota();
        self.remote_memory();
    }

    fn inherited_affinity(&self) {
        self.is_named("affinity-narrow", "none of its threads may run on CPU 6, of 4-6");
        assert_eq!(allowed(self.pid), &cpus(HELD) & &cpus(INHERITED));
        sh(&format!("taskset -apc {HELD} {}", self.pid));
        self.is_gone("affinity-narrow", "");
    }

    fn host_daemon(&self) {
        let daemon = Planted::daemon("noisy", 5, SPIN);
        let report = self.is_named("foreign-threads-ran", "in /system.slice/noisy.service) ran");
        let on_5 = &report["holders"][0]["cpus"][1];
        assert!(on_5["cpu"] == 5 && on_5["verdict"] == "noisy", "{report:#}");

        let as_nobody =
            format!("setpriv --reuid 65534 cpuherd audit --duration 0.5 {}", self.holder);
        let done = try_sh(&as_nobody);
        println!("{}", done.stdout);
        assert_eq!(done.status, Some(1), "{done:?}");
        assert_has(&done.stdout, &["error [foreign-threads-ran]", "noisy.service"]);
        drop(daemon);
        self.is_gone("foreign-threads-ran", "noisy.service");
    }

    fn busy_sibling(&self) {
        let neighbour = Planted::daemon("neighbour", SIBLING, SPIN);
        let report = self.is_named("sibling-busy", "neighbour.service");
        assert_has(&lines(&report, "sibling-busy"), &["CPU 7, the sibling of CPU 6"]);
        assert!(!lines(&report, "foreign-threads-ran").contains("neighbour"), "{report:#}");
        drop(neighbour);
        self.is_gone("sibling-busy", "");
    }

    /// That of the shared folder, which fires whenever a file there is opened.
    fn irq(&self) {
        let _reader = Planted::daemon("reader", 1, "while :; do : </run/job/cmd; done");
        let irqs = sh("grep -e -requests /proc/interrupts | cut -d: -f1");
        let files: Vec<_> = irqs
            .split_whitespace()
            .map(|irq| format!("/proc/irq/{irq}/smp_affinity_list"))
            .collect();
        for file in &files {
            self.lab.afterwards(&format!("echo {} >{file}", read(file)));
            write(file, "4");
        }
        audit_until(self.holder, "the IRQ is seen to fire", |report| {
            let is_lively = |line: &str| line.contains("-requests): ") && !line.contains(": 0/s");
            lines(report, "irqs-routed")
                .lines()
                .any(|line| is_lively(line) && line.ends_with("CPU 4"))
        });
        for file in &files {
            write(file, "0");
        }
        self.is_gone("irqs-routed", "-requests");
    }

    /// One level up, where the workload's own cgroup shows no sign of it.
    fn quota(&self) {
        let pod = self.cgroup.parent().unwrap();
        let file = self.lab.control(pod, self.lab.by_version("cpu.cfs_quota_us", "cpu.max"));
        let _worker = self.inside(SPIN);
        write(&file, "20000");
        self.is_named(
            "quota-throttled",
            &format!("{} may run for 20ms in every 100ms", pod.display()),
        );
        if self.holder == "db" {
            let map = sh("cpuherd status --watch --count 2 --interval 0.5");
            println!("{map}");
            assert!(map.lines().any(|line| line.contains("4:A") && line.contains('#')), "{map}");
        }
        write(&file, self.lab.by_version("-1", "max"));
        let report = self.is_gone("quota-throttled", "");
        assert_eq!(lines(&report, "quota-set"), "");
    }

    fn remote_memory(&self) {
        let cpuset = |file| self.lab.control(&self.cgroup, file);
        if !self.lab.is_v2() {
            write(cpuset("cpuset.memory_migrate"), "1");
        }
        write(cpuset("cpuset.mems"), "0");
        // dd keeps its buffer while it waits for a reader.
        let _hoarder =
            self.inside("exec dd if=/dev/zero bs=40M count=1 > >(exec tail --pid $$ -f /dev/null)");
        self.is_named("memory-remote", "is not on node 1");
        write(cpuset("cpuset.mems"), "1");
        self.is_gone("memory-remote", "");
    }

    /// Runs a script as one of the workload's own processes.
    fn inside(&self, script: &str) -> Planted {
        let join = |controller| {
            let file = self.lab.file(&self.cgroup, controller, "cgroup.procs");
            format!("echo $$ >{}", file.display())
        };
        let joins = ["cpuset", "cpu", "memory", "pids"].map(join).join("; ");
        let script = format!("{joins}; taskset -pc {HELD} $$; {script}");
        let pid = sh(&format!("bash -c '{script}' &>/dev/null & echo $!"));
        Planted(format!("kill -9 {pid}"))
    }

    #[track_caller]
    fn is_named(&self, code: &str, words: &str) -> Value {
        audit_until(self.holder, &format!("{code} says {words:?}"), |report| {
            let mut found = findings(report, code).filter(|one| one["severity"] != "info");
            found.any(|one| one["holder"] == self.holder) && lines(report, code).contains(words)
        })
    }

    /// With no `words`, the whole finding has to go.
    #[track_caller]
    fn is_gone(&self, code: &str, words: &str) -> Value {
        audit_until(self.holder, &format!("{code} no longer says {words:?}"), |report| {
            let audited = report["holders"][0]["cpus"].as_array().into_iter().flatten();
            let audited: CpuSet =
                audited.map(|one| CpuId(one["cpu"].to_string().parse().unwrap())).collect();
            assert_eq!(audited, cpus(HELD), "{report:#}");
            !lines(report, code).lines().any(|line| line.contains(words))
        })
    }
}

/// Holds the script that removes it.
struct Planted(String);

impl Planted {
    fn daemon(name: &str, cpu: u32, script: &str) -> Self {
        sh(&format!(
            "systemd-run -q -u {name} -p Type=exec -p CPUAffinity={cpu} bash -c '{script}'"
        ));
        Self(format!("systemctl stop {name}"))
    }
}

impl Drop for Planted {
    fn drop(&mut self) {
        try_sh(&self.0);
    }
}

#[track_caller]
fn audit(arguments: &str) -> Value {
    let done = try_sh(&format!("exec cpuherd audit --duration 0.5 -o json {arguments}"));
    let report: Value = serde_json::from_str(&done.stdout).unwrap_or_else(|_| panic!("{done:?}"));
    let has_error =
        report["findings"].as_array().into_iter().flatten().any(|one| one["severity"] == "error");
    assert_eq!(done.status, Some(has_error.into()), "{done:?}");
    report
}

#[track_caller]
fn audit_until(arguments: &str, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
    let mut report = Value::Null;
    for attempt in 1..=MOST_AUDITS {
        report = audit(arguments);
        if holds(&report) {
            println!("audit {attempt}: {what}");
            return report;
        }
    }
    panic!("gave up waiting until {what}: {report:#}");
}

fn findings<'a>(report: &'a Value, code: &'a str) -> impl Iterator<Item = &'a Value> {
    report["findings"].as_array().unwrap().iter().filter(move |one| one["code"] == code)
}

/// The summary and the evidence of each finding with this code, a line each.
fn lines(report: &Value, code: &str) -> String {
    let texts = findings(report, code)
        .flat_map(|one| [&one["summary"]].into_iter().chain(one["evidence"].as_array().unwrap()));
    texts.flat_map(|text| [text.as_str().unwrap(), "\n"]).collect()
}
