//! The system calls that say where a process's pages go.

use std::io;

use cpuherd_model::{NodeId, NodeSet, Pid};
use nix::libc::{self, c_long, c_ulong};

/// No architecture has more.
const MOST_NODES: u32 = 1024;
/// The kernel reads one bit fewer than it is told.
const MAXNODE: c_ulong = MOST_NODES as c_ulong + 1;

/// A set of NUMA nodes as the kernel takes it.
#[derive(Clone, Debug)]
pub struct NodeMask([c_ulong; (MOST_NODES / c_ulong::BITS) as usize]);

fn checked(result: c_long) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

impl NodeMask {
    pub fn new(nodes: &NodeSet) -> Self {
        let mut mask = Self([0; _]);
        for NodeId(node) in nodes.iter().filter(|node| node.0 < MOST_NODES) {
            mask.0[(node / c_ulong::BITS) as usize] |= 1 << (node % c_ulong::BITS);
        }
        mask
    }

    /// It does not allocate, so it may be called between fork and exec.
    #[expect(unsafe_code)]
    pub fn interleave_caller(&self) -> io::Result<()> {
        let (call, policy) = (libc::SYS_set_mempolicy, libc::MPOL_INTERLEAVE);
        // SAFETY: the kernel reads no more bits than the mask has.
        checked(unsafe { libc::syscall(call, policy, self.0.as_ptr(), MAXNODE) })
    }

    /// Moves the pages that a process has on these nodes, as far as `to` has room.
    #[expect(unsafe_code)]
    pub fn migrate(&self, process: Pid, to: &Self) -> io::Result<()> {
        let (from, to) = (self.0.as_ptr(), to.0.as_ptr());
        // SAFETY: the kernel reads no more bits than the masks have.
        checked(unsafe { libc::syscall(libc::SYS_migrate_pages, process.0, MAXNODE, from, to) })
    }
}
