//! The kernel's announcements of CPUs, NUMA nodes and memory that come or go.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::netlink::{KOBJECT_UEVENT, SocketAddrNetlink};
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType};

/// The multicast group on which the kernel itself announces devices.
const KERNEL_UEVENTS: u32 = 1;

/// It can be read whenever any device has been announced.
#[derive(Debug)]
pub struct Hotplug(OwnedFd);

impl Hotplug {
    /// The kernel finishes with cpusets a little after it has announced a CPU.
    pub const SETTLING: Duration = Duration::from_millis(500);

    /// Not every container may.
    pub fn listen() -> Option<Self> {
        let (family, flags) =
            (AddressFamily::NETLINK, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK);
        let socket =
            rustix::net::socket_with(family, SocketType::DGRAM, flags, Some(KOBJECT_UEVENT))
                .ok()?;
        rustix::net::bind(&socket, &SocketAddrNetlink::new(0, KERNEL_UEVENTS)).ok()?;
        Some(Self(socket))
    }

    /// Drains the socket, and says whether a CPU, a NUMA node or memory has come or gone.
    pub fn has_happened(&self) -> bool {
        let (mut header, mut has_hotplug) = ([0; 64], false);
        loop {
            match rustix::net::recv(&self.0, &mut header[..], RecvFlags::empty()) {
                Ok((length, _)) => {
                    has_hotplug |=
                        String::from_utf8_lossy(&header[..length]).contains("@/devices/system/");
                }
                // Some were lost, and any of them could have been one.
                Err(Errno::NOBUFS) => has_hotplug = true,
                Err(_) => return has_hotplug,
            }
        }
    }
}

impl AsFd for Hotplug {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
