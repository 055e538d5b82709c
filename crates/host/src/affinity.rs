//! Where a thread may run, by system call, which costs a small part of what `/proc` does.

use cpuherd_model::{CpuId, CpuSet, Pid};
use nix::libc::{self, c_ulong};
use rustix::io::Errno;

/// To the kernel, this is the calling thread.
pub(crate) const CALLER: Pid = Pid(0);

/// The numbers of CPUs to try in turn. The kernel refuses a mask with no room for every possible CPU.
const SIZES: [u32; 3] = [1 << 10, 1 << 13, 1 << 16];

/// A set of CPUs as the kernel takes it. The libraries' own masks stop at 1,024 CPUs.
#[derive(Clone, Debug)]
pub struct AffinityMask(Vec<c_ulong>);

impl AffinityMask {
    pub fn new(cpus: &CpuSet) -> Self {
        let mut words = vec![0];
        for CpuId(cpu) in cpus.iter() {
            let word = (cpu / c_ulong::BITS) as usize;
            words.resize(word + 1, 0);
            words[word] |= 1 << (cpu % c_ulong::BITS);
        }
        Self(words)
    }

    fn cpus(&self) -> CpuSet {
        let words = (0..).zip(&self.0).filter(|&(_, &word)| word != 0);
        let in_word = |(index, &word): (u32, &c_ulong)| {
            let bits = (0..c_ulong::BITS).filter(move |bit| word >> bit & 1 == 1);
            bits.map(move |bit| CpuId(index * c_ulong::BITS + bit))
        };
        words.flat_map(in_word).collect()
    }

    #[expect(unsafe_code)]
    fn read(thread: Pid, size: u32) -> Result<Self, Errno> {
        let mut words: Vec<c_ulong> = vec![0; (size / c_ulong::BITS) as usize];
        let (bytes, start) = (size_of_val(&words[..]), words.as_mut_ptr().cast());
        // SAFETY: the kernel writes no more than the size that it is given.
        checked(unsafe { libc::sched_getaffinity(thread.0.cast_signed(), bytes, start) })?;
        Ok(Self(words))
    }

    #[expect(unsafe_code)]
    fn write(&self, thread: Pid) -> Result<(), Errno> {
        let (bytes, start) = (size_of_val(&self.0[..]), self.0.as_ptr().cast());
        // SAFETY: the kernel reads no more than the size that it is given.
        checked(unsafe { libc::sched_setaffinity(thread.0.cast_signed(), bytes, start) })
    }

    /// It does not allocate, so it may be called between fork and exec.
    pub fn apply_to_caller(&self) -> std::io::Result<()> {
        Ok(self.write(CALLER)?)
    }
}

fn checked(result: libc::c_int) -> Result<(), Errno> {
    if result == 0 { Ok(()) } else { Err(Errno::from_raw_os_error(nix::errno::Errno::last_raw())) }
}

/// `None` if it has ended.
pub(crate) fn of(thread: Pid) -> Option<CpuSet> {
    let mut attempts = SIZES.into_iter().map(|size| AffinityMask::read(thread, size));
    attempts.find(|attempt| !matches!(attempt, Err(Errno::INVAL)))?.ok().map(|mask| mask.cpus())
}

/// Keeps a thread on `cpus`, as far as its cpuset has them.
pub(crate) fn set(thread: Pid, cpus: &CpuSet) -> Result<(), Errno> {
    AffinityMask::new(cpus).write(thread)
}

/// Where the calling thread may run.
pub fn own_cpus() -> Option<CpuSet> {
    of(CALLER)
}

/// Takes the calling thread off the first of `choices` that leaves it a CPU, so that it is not
/// itself the noise that it finds.
pub fn step_aside(choices: &[&CpuSet]) {
    let own = own_cpus().unwrap_or_default();
    if let Some(rest) = choices.iter().map(|&cpus| &own - cpus).find(|rest| !rest.is_empty()) {
        // If it has to stay, it adds a little time to what it measures.
        let _ = set(CALLER, &rest);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mask_holds_cpus_of_any_number() {
        for list in ["", "0", "31-32,63-64", "3,1023-1025,8191"] {
            let cpus: CpuSet = list.parse().unwrap();
            assert_eq!(AffinityMask::new(&cpus).cpus(), cpus);
        }
    }

    #[test]
    fn every_size_of_mask_reads_what_proc_shows() {
        let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
        let list = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap();
        let online = crate::masks::online_cpus(&crate::Root::host()).unwrap();
        let shown = &list.parse::<CpuSet>().unwrap() & &online;
        assert_eq!(own_cpus().as_ref(), Some(&shown));
        assert_eq!(AffinityMask::read(CALLER, SIZES[2]).unwrap().cpus(), shown);
    }
}
