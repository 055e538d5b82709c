//! The masks that are not cgroups: those of interrupts, workqueues and threads.

pub(crate) mod irqbalance;
pub(crate) mod threads;

use std::path::{Path, PathBuf};

use cpuherd_engine::isolation::Mask;
use cpuherd_model::{CpuId, CpuSet};
use cpuherd_node::Fault;
use rustix::io::Errno;

use crate::topology::sysfs::parse_mask;
use crate::{Root, affinity};

const IRQS: &str = "/proc/irq";
const DEFAULT_IRQ: &str = "/proc/irq/default_smp_affinity";
const WORKQUEUES: &str = "/sys/devices/virtual/workqueue/cpumask";

pub(crate) fn online_cpus(root: &Root) -> Option<CpuSet> {
    root.read_text("/sys/devices/system/cpu/online").ok()?.parse().ok()
}

/// Those of `isolcpus=`.
pub(crate) fn isolated_cpus(root: &Root) -> CpuSet {
    let list = root.read_text("/sys/devices/system/cpu/isolated").ok();
    list.and_then(|list| list.parse().ok()).unwrap_or_default()
}

/// Every CPU that the kernel could ever have, plugged in or not.
pub(crate) fn possible_cpus(root: &Root) -> Result<CpuSet, Fault> {
    let list = root.read_text("/sys/devices/system/cpu/possible")?;
    list.parse().map_err(Fault::new)
}

/// A mask as the kernel prints it: hexadecimal, with a comma after every 32 bits.
fn to_hex(cpus: &CpuSet) -> String {
    let mut words = vec![0_u32];
    for CpuId(cpu) in cpus.iter() {
        words.resize(cpu as usize / 32 + 1, 0);
        words[cpu as usize / 32] |= 1 << (cpu % 32);
    }
    words.iter().rev().map(|word| format!("{word:x}")).collect::<Vec<_>>().join(",")
}

fn file(mask: &Mask) -> Option<PathBuf> {
    match mask {
        Mask::DefaultIrq => Some(DEFAULT_IRQ.into()),
        Mask::Irq(number) => Some(format!("{IRQS}/{number}/smp_affinity").into()),
        Mask::Workqueues => Some(WORKQUEUES.into()),
        _ => None,
    }
}

pub(crate) fn list(root: &Root) -> Vec<Mask> {
    let irqs = root.list(IRQS).unwrap_or_default();
    let irqs = irqs.iter().filter_map(|name| name.parse().ok()).map(Mask::Irq);
    irqs.chain([Mask::DefaultIrq, Mask::Workqueues])
        .chain(irqbalance::running(root).into_iter().map(Mask::Balancer))
        .collect()
}

pub(crate) fn read(root: &Root, mask: &Mask) -> Result<Option<CpuSet>, Fault> {
    match *mask {
        Mask::Balancer(pid) => irqbalance::allowed(root, pid),
        // Once the kernel has bound it, nothing of cpuherd's is left in it to undo.
        Mask::KernelThread(thread) => Ok(affinity::of(thread.id)
            .filter(|_| threads::identify_movable(root, thread.id) == Some(thread))),
        Mask::Thread(thread) => {
            Ok(affinity::of(thread.id).filter(|_| threads::is_alive(root, thread)))
        }
        // The other file lacks the CPUs of isolated partitions. Linux has this one from 6.8.
        Mask::Workqueues
            if let Ok(requested) = root.read_text(format!("{WORKQUEUES}_requested")) =>
        {
            Ok(parse_mask(&requested))
        }
        // An IRQ can be freed at any moment, and a container may be shown none of these.
        _ => Ok(file(mask).and_then(|file| parse_mask(&root.read_text(file).ok()?))),
    }
}

pub(crate) fn write(root: &Root, mask: &Mask, cpus: &CpuSet) -> Result<(), Fault> {
    match *mask {
        Mask::Balancer(pid) => irqbalance::allow(root, pid, cpus),
        Mask::KernelThread(thread) | Mask::Thread(thread) => {
            // A thread shows only its online CPUs. One that gets them all back had no limit.
            let has_all = online_cpus(root).is_some_and(|online| online.is_subset(cpus));
            let cpus = if has_all { &possible_cpus(root)? } else { cpus };
            affinity::set(thread.id, cpus).map_err(|errno| {
                Fault::io("set the affinity of", format!("/proc/{}", thread.id), &errno.into())
            })
        }
        _ => file(mask).map_or(Ok(()), |file| write_mask(root, &file, cpus)),
    }
}

fn write_mask(root: &Root, file: &Path, cpus: &CpuSet) -> Result<(), Fault> {
    let value = to_hex(cpus);
    let fault = match root.write(file, &value) {
        Ok(()) => return Ok(()),
        Err(error) => Fault::write(error.path, value, &error.cause),
    };
    Err(match fault.errno() {
        Some(Errno::NOSPC) => fault.with_remedy(format_args!(
            "There is no free interrupt vector on {cpus:#}. Isolate fewer CPUs, or give devices \
             fewer queues."
        )),
        _ => fault,
    })
}

pub(crate) fn locate(mask: &Mask) -> String {
    match mask {
        Mask::Balancer(_) => "irqbalance's CPUs".to_owned(),
        Mask::KernelThread(thread) => format!("the affinity of kernel thread {}", thread.id),
        Mask::Init(_) => "the affinity of PID 1".to_owned(),
        Mask::Thread(thread) => format!("the affinity of thread {}", thread.id),
        _ => file(mask).unwrap_or_default().display().to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mask_is_read_and_written_in_groups_of_32_bits() {
        let cases =
            [("0-7", "ff"), ("0,31", "80000001"), ("32", "1,0"), ("4,64-65", "3,0,10"), ("", "0")];
        for (list, hex) in cases {
            assert_eq!(to_hex(&list.parse().unwrap()), hex);
        }
        assert_eq!(parse_mask("03,00000000,00000010"), "4,64-65".parse().ok());
        assert_eq!(parse_mask("0x"), None);
    }
}
