//! Reads any unit's properties, and sets its `AllowedCPUs`, and forgets what was set.

use std::fmt::Write;
use std::path::PathBuf;
use std::{fs, io};

use cpuherd_engine::cgroup::{CgroupVersion, Knob, Value};
use cpuherd_model::{CpuId, CpuSet};
use cpuherd_node::Fault;
use zbus::OwnedVariant;

use super::units::properties;
use super::{PATH, Systemd, SystemdError, UnitFiles};
use crate::Root;

/// Where systemd saves a property that was set at run time, for a transient unit and any other.
pub(super) const SAVED_IN: [&str; 2] = ["/run/systemd/transient", "/run/systemd/system.control"];
pub(super) const DROP_IN: &str = "50-AllowedCPUs.conf";
/// Drop-ins apply in the order of their names.
const LAST_DROP_IN: &str = "zz-cpuherd.conf";

/// D-Bus allows only letters and digits in a path, and no digit first.
fn object_path(unit: &str) -> String {
    let mut path = format!("{PATH}/unit/");
    for (at, byte) in unit.bytes().enumerate() {
        if byte.is_ascii_alphabetic() || (byte.is_ascii_digit() && at > 0) {
            path.push(byte.into());
        } else {
            _ = write!(path, "_{byte:02x}");
        }
    }
    path
}

impl Systemd {
    /// `kind` is `Unit`, or for what only some units have, a type such as `Service`. Asking loads
    /// the unit.
    pub(super) fn property<T>(&self, unit: &str, kind: &str, name: &str) -> Result<T, SystemdError>
    where
        T: TryFrom<OwnedVariant>,
    {
        let arguments = (format!("org.freedesktop.systemd1.{kind}"), name);
        let reply =
            self.call_on(&object_path(unit), "org.freedesktop.DBus.Properties", "Get", &arguments)?;
        let odd = |_| io::Error::other(format!("{name} has an unexpected type")).into();
        reply.body::<OwnedVariant>()?.try_into().map_err(odd)
    }

    pub fn is_loaded(&self, unit: &str) -> Result<bool, SystemdError> {
        Ok(self.property::<String>(unit, "Unit", "LoadState")? == "loaded")
    }

    pub fn has_no_cgroup(&self, unit: &str) -> Result<bool, SystemdError> {
        Ok(self.property::<String>(unit, &kind_of(unit), "ControlGroup")?.is_empty())
    }

    /// Whether it still counts a drop-in for `AllowedCPUs` that has been removed.
    pub fn misses_a_drop_in(&self, root: &Root, unit: &str) -> Result<bool, SystemdError> {
        let counted: Vec<String> = self.property(unit, "Unit", "DropInPaths")?;
        let is_ours = |path: &&String| path.ends_with(DROP_IN) || path.ends_with(LAST_DROP_IN);
        Ok(counted.iter().filter(is_ours).any(|path| !root.exists(path)))
    }

    pub fn needs_reload(&self, unit: &str) -> Result<bool, SystemdError> {
        self.property(unit, "Unit", "NeedDaemonReload")
    }

    pub fn delegates_cpuset(&self, unit: &str) -> Result<bool, SystemdError> {
        let kind = kind_of(unit);
        if kind != "Service" && kind != "Scope" {
            return Ok(false);
        }
        let delegated: Vec<String> = self.property(unit, &kind, "DelegateControllers")?;
        Ok(delegated.iter().any(|controller| controller == "cpuset"))
    }

    /// Has systemd read its files again.
    pub fn reload(&self) -> Result<(), SystemdError> {
        self.call("Reload", &())?;
        self.wait_for_cgroups()
    }

    /// Has it disable the controllers that a slice and those above no longer need. A reload does not
    /// do that, but collecting a unit does, and any name of a slice loads one. `""` is the root.
    pub fn review_controllers(&self, slice: &str) -> Result<(), SystemdError> {
        let stem = slice.strip_suffix(".slice").map(|stem| format!("{stem}-")).unwrap_or_default();
        self.is_loaded(&format!("{stem}cpuherd_review.slice"))?;
        self.wait_for_cgroups()
    }

    /// It writes the cgroups after it has answered, and before it takes the next call.
    fn wait_for_cgroups(&self) -> Result<(), SystemdError> {
        self.call_on(PATH, "org.freedesktop.DBus.Peer", "Ping", &()).map(drop)
    }

    /// `None` if there is no such unit.
    pub fn allowed_cpus(&self, unit: &str) -> Result<Option<CpuSet>, SystemdError> {
        let kind = kind_of(unit);
        // A slice needs no file.
        if kind != "Slice" && !self.is_loaded(unit)? {
            return Ok(None);
        }
        let bytes: Vec<u8> = self.property(unit, &kind, "AllowedCPUs")?;
        let bits = bytes.iter().flat_map(|byte| (0..8).map(move |bit| byte >> bit & 1 == 1));
        Ok(Some((0..).zip(bits).filter_map(|(id, is_set)| is_set.then_some(CpuId(id))).collect()))
    }

    /// A unit that is masked, or has gone meanwhile, starts nothing and is no error.
    pub fn set_allowed_cpus(&self, unit: &str, cpus: &CpuSet) -> Result<(), SystemdError> {
        match self.set_values(unit, &[(Knob::Cpus, Value::Cpus(cpus.clone()))], CgroupVersion::V2) {
            Err(error) if error.is("NoSuchUnit") || error.is("UnitMasked") => Ok(()),
            result => result,
        }
    }
}

/// `Service` for a service, and so on.
fn kind_of(unit: &str) -> String {
    let mut kind = unit.rsplit('.').next().unwrap_or_default().to_owned();
    kind.get_mut(..1).into_iter().for_each(str::make_ascii_uppercase);
    kind
}

/// The `AllowedCPUs` that systemd saved at run time, which outlive a unit's own files.
pub(crate) fn saved_allowed_cpus(root: &Root, unit: &str) -> Option<CpuSet> {
    let read = |folder| root.read_text(format!("{folder}/{unit}.d/{DROP_IN}")).ok();
    let text = SAVED_IN.into_iter().find_map(read)?;
    let list = text.lines().rev().find_map(|line| line.strip_prefix("AllowedCPUs="))?;
    list.trim().replace(' ', ",").parse().ok()
}

fn last_drop_in(root: &Root, unit: &str) -> PathBuf {
    root.shown(format!("{}/{unit}.d/{LAST_DROP_IN}", SAVED_IN[1]))
}

/// Makes `cpus` what the unit's files say. systemd's own run-time drop-in loses to one in `/etc`,
/// and in older releases only adds to earlier lists.
pub(crate) fn keep_through_reloads(root: &Root, unit: &str, cpus: &CpuSet) -> Result<(), Fault> {
    let saved = saved_allowed_cpus(root, unit);
    // Without that drop-in the unit is gone, or `/run` is full.
    if saved.as_ref() != Some(cpus) || UnitFiles::allowed_cpus(root, unit) == *cpus {
        return Ok(());
    }
    let file = last_drop_in(root, unit);
    let text = format!("[{}]\nAllowedCPUs=\nAllowedCPUs={cpus}\n", kind_of(unit));
    let folder = file.parent().map_or(Ok(()), fs::create_dir_all);
    folder.and_then(|()| fs::write(&file, text)).map_err(|error| Fault::io("write", file, &error))
}

/// Undoes [`keep_through_reloads`].
pub(crate) fn remove_last_drop_in(root: &Root, unit: &str) {
    let file = last_drop_in(root, unit);
    if fs::remove_file(&file).is_ok() {
        // It refuses to go if it has other drop-ins.
        _ = file.parent().map(fs::remove_dir);
    }
}

/// Whether any scope has a device filter, as a container's does.
pub(crate) fn has_filtered_scopes(root: &Root) -> bool {
    let [transient, _] = SAVED_IN;
    let names = root.list(transient).unwrap_or_default();
    names.iter().filter(|name| kind_of(name) == "Scope").any(|scope| {
        let text = root.read_text(format!("{transient}/{scope}")).unwrap_or_default();
        text.lines().any(|line| line.starts_with("Device"))
            || root.exists(format!("{transient}/{scope}.d/50-DevicePolicy.conf"))
    })
}

/// Removes the drop-ins in which systemd saved a value. They would overrule whatever the unit's own
/// files come to say, until the next boot.
pub(crate) fn forget_value(root: &Root, unit: &str, knob: Knob, version: CgroupVersion) {
    if knob == Knob::Cpus {
        remove_last_drop_in(root, unit);
    }
    for folder in SAVED_IN.map(|folder| root.shown(format!("{folder}/{unit}.d"))) {
        for (name, _) in properties(knob, &knob.initial(version), version) {
            if fs::remove_file(folder.join(format!("50-{name}.conf"))).is_ok() {
                // It refuses to go if it has other drop-ins.
                _ = fs::remove_dir(&folder);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drop_in_is_read_until_it_is_forgotten() {
        let top = tempfile::tempdir().unwrap();
        let folder = top.path().join("run/systemd/system.control/a.service.d");
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join(DROP_IN), "# Do not edit.\n[Service]\nAllowedCPUs=0-1 4-7\n")
            .unwrap();
        let root = Root::new(top.path()).unwrap();
        assert_eq!(saved_allowed_cpus(&root, "a.service"), Some("0-1,4-7".parse().unwrap()));
        forget_value(&root, "a.service", Knob::Cpus, CgroupVersion::V2);
        assert_eq!(saved_allowed_cpus(&root, "a.service"), None);
    }

    #[test]
    fn a_units_path_has_only_letters_and_digits() {
        assert_eq!(
            object_path("9p@a-1.service"),
            "/org/freedesktop/systemd1/unit/_39p_40a_2d1_2eservice"
        );
    }
}
