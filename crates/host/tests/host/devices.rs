use cpuherd_host::device_nodes;

use crate::Tree;

const FIRST: &str = "/sys/devices/pci0000:00/0000:00:03.0";
const SECOND: &str = "/sys/devices/pci0000:80/0000:80:01.0/0000:8a:00.0";
const VIRTUAL: &str = "/sys/devices/virtual";

fn machine() -> Tree {
    let tree = Tree::new();
    let device = |class: &str, folder: String| {
        let name = folder.rsplit('/').next().unwrap();
        tree.file(&format!("{folder}/uevent"), "").link(&format!("/sys/{class}/{name}"), &folder);
        folder
    };
    tree.file(&format!("{FIRST}/numa_node"), 0).file(&format!("{SECOND}/numa_node"), 8);
    device("bus/pci/devices", SECOND.into());
    let unplaced = device("bus/pci/devices", "/sys/devices/pci0000:00/0000:00:04.0".into());
    tree.file(&format!("{unplaced}/numa_node"), -1);

    let eth0 = device("class/net", format!("{FIRST}/virtio0/net/eth0"));
    let eth1 = device("class/net", format!("{SECOND}/net/eth1"));
    let [bond, vlan, _] =
        ["bond0", "bond0.7", "lo"].map(|name| device("class/net", format!("{VIRTUAL}/net/{name}")));
    tree.link(&format!("{eth1}/device"), SECOND)
        .link(&format!("{bond}/lower_eth0"), &eth0)
        .link(&format!("{bond}/lower_eth1"), &eth1)
        .link(&format!("{vlan}/lower_bond0"), "../bond0");

    let subsystem = format!("{VIRTUAL}/nvme-subsystem/nvme-subsys0");
    let disk = device("class/block", format!("{subsystem}/nvme0n1"));
    let partition = device("class/block", format!("{disk}/nvme0n1p1"));
    let mapped = device("class/block", format!("{VIRTUAL}/block/dm-0"));
    tree.link(&format!("{subsystem}/nvme0"), &format!("{SECOND}/nvme/nvme0"))
        .file(&format!("{partition}/partition"), 1)
        .link(&format!("{mapped}/slaves/nvme0n1p1"), &partition)
        .link("/dev/mapper/data", "../dm-0");
    tree
}

#[test]
fn a_device_is_where_the_hardware_under_it_is() {
    let tree = machine();
    let cases = [
        ("0000:8a:00.0", "8"),
        ("8A:00.0", "8"),
        ("00:04.0", ""),
        ("eth0", "0"),
        ("bond0.7", "0,8"),
        ("lo", ""),
        ("nvme0n1", "8"),
        ("/dev/nvme0n1p1", "8"),
        ("/dev/mapper/data", "8"),
    ];
    for (name, nodes) in cases {
        assert_eq!(device_nodes(&tree.root(), name).unwrap().to_string(), nodes, "{name}");
    }
}

#[test]
fn an_unknown_name_is_refused_with_the_interfaces_that_there_are() {
    let tree = machine();
    for name in ["eth9", "", "..", "../net/eth0", "/etc/passwd", "/dev"] {
        let message = device_nodes(&tree.root(), name).unwrap_err().to_string();
        assert!(message.ends_with("the interfaces here are: eth1)"), "{name}: {message}");
    }
}
