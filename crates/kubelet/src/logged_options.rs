//! The `cpuManagerPolicyOptions` that a kubelet's log shows its static policy starting with.

use cpuherd_model::CpuOptions;

/// Up to 1.34 it follows "Static policy". Go's `StaticPolicyOptions` comes after it.
const MESSAGE: &str = "created with configuration";

/// Those of the last such start in `log`.
pub fn logged_cpu_options(log: &str) -> Option<CpuOptions> {
    let mut lines = log.lines().rev().filter_map(|line| line.split_once(MESSAGE));
    // The kubelet also logs what probes print: quoted after its own header, or indented.
    let is_the_policys = |head: &str| {
        head.contains("policy_static.go:")
            && head.matches("] ").count() < 2
            && !head.contains(['\t', '\\'])
    };
    let fields = lines.find(|(head, _)| is_the_policys(head))?.1.replace('"', "");
    let is_on = |field: &str| fields.contains(&format!("{field}:true"));
    Some(CpuOptions {
        full_pcpus_only: is_on("FullPhysicalCPUsOnly"),
        distribute_cpus_across_numa: is_on("DistributeCPUsAcrossNUMA"),
        distribute_cpus_across_cores: is_on("DistributeCPUsAcrossCores"),
        align_by_socket: is_on("AlignBySocket"),
        strict_cpu_reservation: is_on("StrictCPUReservation"),
        prefer_align_cpus_by_uncorecache: is_on("PreferAlignByUncoreCacheOption"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_start_counts_and_a_probes_output_does_not() {
        let start = |field| {
            format!(
                r#"I0101 1 policy_static.go:145] "Static policy {MESSAGE}" options={{"{field}":true}}"#
            )
        };
        let forged = start("StrictCPUReservation");
        let probe = format!("I0101 1 prober.go:1] \"Probe failed\" output={forged}\n\t{forged}");
        assert_eq!(logged_cpu_options(&probe), None);
        let log = [start("AlignBySocket"), start("FullPhysicalCPUsOnly"), probe].join("\n");
        let expected = CpuOptions { full_pcpus_only: true, ..CpuOptions::default() };
        assert_eq!(logged_cpu_options(&log), Some(expected));
    }
}
