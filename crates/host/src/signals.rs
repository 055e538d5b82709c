//! Signals, taken as events from a file and never in a handler.

use std::os::fd::{AsFd, BorrowedFd};

use cpuherd_model::Pid;
use nix::libc;
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

/// One that has arrived.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    pub number: i32,
    /// The terminal sent it, and so to every process of the job at once.
    pub is_from_kernel: bool,
}

#[derive(Debug)]
pub struct Signals(SignalFd);

/// All but those that report a fault of this process itself.
fn held() -> SigSet {
    let mut set = SigSet::all();
    for fault in [
        Signal::SIGSEGV,
        Signal::SIGBUS,
        Signal::SIGFPE,
        Signal::SIGILL,
        Signal::SIGSYS,
        Signal::SIGTRAP,
    ] {
        set.remove(fault);
    }
    set
}

/// Holds signals back from now on, in this thread and in those that it starts.
pub fn hold() {
    // This fails only for an invalid `how`.
    let _ = held().thread_block();
}

/// Lets them through again.
pub fn release() {
    let _ = held().thread_unblock();
}

impl Signals {
    pub fn open() -> nix::Result<Self> {
        hold();
        SignalFd::with_flags(&held(), SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK).map(Self)
    }

    /// The next one, if one is waiting.
    pub fn take(&self) -> Option<Arrival> {
        let info = self.0.read_signal().ok()??;
        Some(Arrival {
            number: info.ssi_signo.cast_signed(),
            is_from_kernel: info.ssi_code == libc::SI_KERNEL,
        })
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Sends any signal, real-time ones too. A process that has ended is no error.
#[expect(unsafe_code)]
pub fn send(pid: Pid, number: i32) {
    // SAFETY: `kill` takes no pointer. A pid is positive, so it never means a group.
    unsafe { libc::kill(pid.0.max(1).cast_signed(), number) };
}

#[expect(unsafe_code)]
pub fn restore_default(number: i32) {
    // SAFETY: no handler is installed.
    unsafe { libc::signal(number, libc::SIG_DFL) };
}

#[expect(unsafe_code)]
pub fn is_ignored(number: i32) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only reads.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(number, std::ptr::null(), &raw mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Lets a signal do to this process what it does by default. After a stop, this returns.
pub fn suffer(number: i32) {
    restore_default(number);
    send(Pid(std::process::id()), number);
    if let Ok(signal) = Signal::try_from(number) {
        let only = SigSet::from(signal);
        let _ = only.thread_swap_mask(SigmaskHow::SIG_UNBLOCK).and_then(|_| only.thread_block());
    }
}
