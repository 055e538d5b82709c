//! Where the kubelet looks for the cgroups that its settings name.

use cpuherd_model::Driver;

/// The cgroup that `cgroupRoot` stands for.
///
/// The systemd driver makes a slice of every part, even of one that already is a unit's name:
/// `/machine` means `/machine.slice`, and `/machine.slice` means `/machine.slice.slice`.
pub fn cgroup_root_path(root: &str, driver: Driver) -> String {
    path(root.split('/'), driver)
}

/// The cgroup that holds every pod.
pub fn pods_path(root: &str, driver: Driver) -> String {
    path(root.split('/').chain(["kubepods"]), driver)
}

/// The cgroup that `systemReservedCgroup` or `kubeReservedCgroup` stands for. Here the systemd
/// driver reads only the last part, as the name of a slice.
pub fn reserved_cgroup_path(name: &str, driver: Driver) -> String {
    match driver {
        Driver::Cgroupfs => path(name.split('/'), driver),
        Driver::Systemd => {
            let last = name.rsplit('/').find(|part| !part.is_empty()).unwrap_or_default();
            path(last.strip_suffix(".slice").unwrap_or(last).split('-'), driver)
        }
    }
}

fn path<'a>(parts: impl Iterator<Item = &'a str>, driver: Driver) -> String {
    let (mut folders, mut slice) = (Vec::new(), Vec::new());
    for part in parts.filter(|part| !matches!(*part, "" | ".")) {
        slice.push(part.replace('-', "_"));
        folders.push(match driver {
            Driver::Cgroupfs => part.to_owned(),
            Driver::Systemd => format!("{}.slice", slice.join("-")),
        });
    }
    format!("/{}", folders.join("/"))
}

#[cfg(test)]
mod tests {
    use Driver::{Cgroupfs, Systemd};

    use super::*;

    #[test]
    fn names_are_spelt_as_the_kubelet_spells_them() {
        let machine = "/machine.slice/machine-kubespawn0.scope";
        assert_eq!(cgroup_root_path(machine, Cgroupfs), machine);
        assert_eq!(
            cgroup_root_path(machine, Systemd),
            "/machine.slice.slice/machine.slice-machine_kubespawn0.scope.slice"
        );
        assert_eq!(cgroup_root_path("/", Systemd), "/");
        assert_eq!(pods_path("", Cgroupfs), "/kubepods");
        assert_eq!(pods_path("/kubelet", Systemd), "/kubelet.slice/kubelet-kubepods.slice");
        assert_eq!(reserved_cgroup_path("/system", Systemd), "/system.slice");
        assert_eq!(reserved_cgroup_path("/a.slice/a-b.slice/", Systemd), "/a.slice/a-b.slice");
    }
}
