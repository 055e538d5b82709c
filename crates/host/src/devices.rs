//! Finds the NUMA nodes that a PCI address, a network interface or a block device is attached to.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use cpuherd_model::{NodeId, NodeSet};

use crate::{FileError, Root};

const INTERFACES: &str = "/sys/class/net";
const DISKS: &str = "/sys/class/block";

#[derive(Debug, thiserror::Error)]
pub enum DeviceError {
    #[error(
        "{name:?} is no PCI address, network interface or block device of this machine; \
         name one as in 0000:3b:00.0, eth0 or /dev/nvme0n1 (the interfaces here are: {})",
        interfaces.join(", ")
    )]
    Unknown { name: String, interfaces: Vec<String> },
    #[error(transparent)]
    File(#[from] FileError),
}

/// The nodes of the hardware behind `name`: several for a bond or an array that spans sockets,
/// and none for a virtual device or where the firmware does not tell.
pub fn device_nodes(root: &Root, name: &str) -> Result<NodeSet, DeviceError> {
    let Some(device) = find(root, name)? else {
        let mut interfaces = root.list(INTERFACES).unwrap_or_default();
        interfaces.retain(|name| root.exists(format!("{INTERFACES}/{name}/device")));
        return Err(DeviceError::Unknown { name: name.to_owned(), interfaces });
    };
    let (mut nodes, mut seen, mut waiting) = (NodeSet::new(), BTreeSet::new(), vec![device]);
    while let Some(device) = waiting.pop() {
        let device = root.canonical(device)?;
        if seen.insert(device.clone()) {
            let lower = built_on(root, &device);
            if lower.is_empty() {
                nodes.extend(own_node(root, &device)?);
            }
            waiting.extend(lower);
        }
    }
    Ok(nodes)
}

fn find(root: &Root, name: &str) -> Result<Option<PathBuf>, FileError> {
    let candidates = if name.starts_with('/') {
        // Names in /dev/mapper and /dev/disk are links to the kernel's, in which `!` stands for `/`.
        let node = root.canonical(name)?;
        let disk = node.strip_prefix("/dev").ok().and_then(Path::to_str);
        disk.map(|disk| (DISKS, disk.replace('/', "!"))).into_iter().collect()
    } else {
        let address = name.to_ascii_lowercase();
        vec![
            (INTERFACES, name.to_owned()),
            (DISKS, name.to_owned()),
            ("/sys/class/infiniband", name.to_owned()),
            ("/sys/bus/pci/devices", format!("0000:{address}")),
            ("/sys/bus/pci/devices", address),
        ]
    };
    let is_a_name = |name: &str| !name.contains('/') && !matches!(name, "" | "." | "..");
    let named = candidates.into_iter().filter(|(_, name)| is_a_name(name));
    Ok(named.map(|(class, name)| Path::new(class).join(name)).find(|path| root.exists(path)))
}

/// The devices under a partition, a bond, a bridge, a VLAN, an array, a mapped device or a disk
/// with several paths.
fn built_on(root: &Root, device: &Path) -> Vec<PathBuf> {
    if root.exists(device.join("partition")) {
        return device.parent().map(Path::to_owned).into_iter().collect();
    }
    let entries = |folder: PathBuf, prefix: &'static str| {
        let names = root.list(&folder).unwrap_or_default().into_iter();
        names.filter(move |name| name.starts_with(prefix)).map(move |name| folder.join(name))
    };
    let mut lower: Vec<_> = entries(device.to_owned(), "lower_")
        .chain(entries(device.join("slaves"), ""))
        .chain(entries(device.join("multipath"), ""))
        .collect();
    // On older kernels, only its subsystem leads from a namespace to its controllers.
    if lower.is_empty() && device.starts_with("/sys/devices/virtual/nvme-subsystem") {
        let siblings = entries(device.with_file_name(""), "nvme");
        lower.extend(siblings.filter(|path| root.read_link(path).is_ok()));
    }
    lower
}

/// The nearest ancestor that knows: for a virtio or USB device, the PCI function above it.
fn own_node(root: &Root, device: &Path) -> Result<Option<NodeId>, FileError> {
    for folder in device.ancestors().take_while(|folder| folder.starts_with("/sys/devices")) {
        let node = root.read_optional(folder.join("numa_node"))?;
        if let Some(node) = node.and_then(|node| node.parse::<u16>().ok()) {
            return Ok(Some(NodeId(node.into())));
        }
    }
    Ok(None)
}
