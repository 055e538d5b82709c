//! Reads `CPUAffinity=` and `AllowedCPUs=` from the files of every service and slice.
//!
//! systemd knows only the units that it has loaded, loads one for each question, and answers only
//! root. The files tell of all of them, to anyone.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use cpuherd_engine::UnitCpus;
use cpuherd_engine::cgroup::CgroupPath;
use cpuherd_model::CpuSet;

use super::pinning::{cgroup_of, is_service};
use super::unit_scan::{files_without_cpus, is_slice, search_path};
use crate::Root;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct UnitFiles {
    /// Only those that have either setting.
    pub units: BTreeMap<CgroupPath, UnitCpus>,
    /// The `CPUAffinity=` that `service.d` gives every service.
    pub of_every_service: CpuSet,
}

/// What the files of one unit have said so far.
#[derive(Default)]
struct UnitSettings {
    cpus: UnitCpus,
    slice: Option<String>,
}

/// The entries of the search path.
#[derive(Default)]
struct Index {
    fragments: BTreeMap<String, PathBuf>,
    /// The other names of each unit that has any.
    aliases: BTreeMap<String, Vec<String>>,
    /// For each name with a `.d` folder, those folders with their places in the search path.
    drop_ins: BTreeMap<String, Vec<(usize, PathBuf)>>,
    /// The units whose fragments are plain files with neither setting, as nearly all are.
    without_cpus: BTreeSet<String>,
}

impl UnitFiles {
    /// A file that cannot be read or understood says nothing, as it does to systemd.
    pub fn read(root: &Root) -> Self {
        let index = Index::read(root);
        let mut common = UnitSettings::default();
        index.drop_ins(root, &["service".to_owned()]).for_each(|file| common.read(root, &file));
        let mut files = Self { of_every_service: common.cpus.cpu_affinity, ..Self::default() };
        for name in index.units() {
            let Some(UnitSettings { cpus, slice }) = index.settings(root, name) else { continue };
            if cpus != UnitCpus::default() {
                files.units.insert(cgroup(name, slice), cpus);
            }
        }
        files
    }

    /// What a reload would give one unit of any type. Drop-ins under its aliases are not read.
    pub fn allowed_cpus(root: &Root, unit: &str) -> CpuSet {
        let mut index = Index::default();
        let folders = drop_in_names(unit).chain(unit.rsplit('.').next().map(String::from));
        let fragments = [unit.to_owned()].into_iter().chain(template_of(unit));
        let names: Vec<_> = folders.map(|name| name + ".d").chain(fragments).collect();
        for (place, folder) in search_path(root) {
            let exists = |name: &&String| root.exists(Path::new(folder).join(name));
            names.iter().filter(exists).for_each(|name| index.add(place, folder, name));
        }
        index.settings(root, unit).map(|settings| settings.cpus.allowed_cpus).unwrap_or_default()
    }
}

fn cgroup(unit: &str, slice: Option<String>) -> CgroupPath {
    let slice = match unit.split_once('@') {
        _ if !is_service(unit) => {
            unit.rsplit_once('-').map_or("-", |(parent, _)| parent).to_owned() + ".slice"
        }
        _ if let Some(slice) = slice => slice,
        Some((template, _)) => format!("system-{}.slice", template.replace('-', r"\x2d")),
        None => "system.slice".to_owned(),
    };
    cgroup_of(unit, &slice)
}

/// `a@.service` for `a@b.service`.
fn template_of(unit: &str) -> Option<String> {
    let ((stem, _), (_, kind)) = (unit.split_once('@')?, unit.rsplit_once('.')?);
    Some(format!("{stem}@.{kind}"))
}

/// The names under which drop-ins for `unit` may be, other than its type, the most specific first.
fn drop_in_names(unit: &str) -> impl Iterator<Item = String> {
    let (stem, kind) = unit.rsplit_once('.').unwrap_or_default();
    let stem = stem.split('@').next().unwrap_or_default();
    let prefixes = stem.rmatch_indices('-').map(move |(at, _)| format!("{}.{kind}", &stem[..=at]));
    [unit.to_owned()].into_iter().chain(template_of(unit)).chain(prefixes)
}

impl Index {
    fn read(root: &Root) -> Self {
        let mut index = Self::default();
        for (place, folder) in search_path(root) {
            let mut names = root.list(folder).unwrap_or_default();
            names.retain(|name| {
                name.strip_suffix(".d").is_some() || is_service(name) || is_slice(name)
            });
            let new = names.iter().filter(|name| !index.fragments.contains_key(*name));
            index.without_cpus.extend(files_without_cpus(root, folder, new));
            for name in &names {
                index.add(place, folder, name);
            }
        }
        let links = index.fragments.iter().filter(|(name, _)| !index.without_cpus.contains(*name));
        let targets = links.filter_map(|(name, path)| {
            let target = root.read_link(path).ok()?.file_name()?.to_str()?.to_owned();
            let is_instance = template_of(name).as_ref() == Some(&target);
            let is_alias = target != *name && !is_instance && index.fragments.contains_key(&target);
            is_alias.then(|| (name.clone(), target))
        });
        for (alias, unit) in targets.collect::<Vec<_>>() {
            index.fragments.remove(&alias);
            index.aliases.entry(unit).or_default().push(alias);
        }
        index
    }

    fn add(&mut self, place: usize, folder: &str, name: &str) {
        let path = Path::new(folder).join(name);
        match name.strip_suffix(".d") {
            Some(unit) => self.drop_ins.entry(unit.to_owned()).or_default().push((place, path)),
            None => drop(self.fragments.entry(name.to_owned()).or_insert(path)),
        }
    }

    /// A slice or an instance needs no file of its own.
    fn units(&self) -> BTreeSet<&str> {
        let without_file = self.drop_ins.keys().filter(|name| {
            !name.contains("-.") && (is_slice(name) || (is_service(name) && name.contains('@')))
        });
        self.fragments.keys().chain(without_file).map(String::as_str).collect()
    }

    /// `None` for a unit that is masked or has no file.
    fn settings(&self, root: &Root, unit: &str) -> Option<UnitSettings> {
        let aliases = self.aliases.get(unit).into_iter().flatten().map(String::as_str);
        let mut names: Vec<_> = [unit].into_iter().chain(aliases).flat_map(drop_in_names).collect();
        names.extend(unit.rsplit('.').next().map(String::from));
        let drop_ins: Vec<_> = self.drop_ins(root, &names).collect();
        let mut settings = UnitSettings::default();
        match self.fragments.get(unit).or_else(|| self.fragments.get(&template_of(unit)?)) {
            Some(_) if drop_ins.is_empty() && self.without_cpus.contains(unit) => {}
            Some(file) => settings.add(&root.read_text(file).ok().filter(|it| !it.is_empty())?),
            None if !is_service(unit) => {}
            None => return None,
        }
        for file in &drop_ins {
            settings.read(root, file);
        }
        Some(settings)
    }

    /// The drop-ins under `names`, in the order in which they apply. The last name is the type's.
    fn drop_ins(&self, root: &Root, names: &[String]) -> impl Iterator<Item = PathBuf> + use<> {
        let mut folders = Vec::new();
        for (rank, name) in names.iter().enumerate() {
            let found = self.drop_ins.get(name).into_iter().flatten();
            folders.extend(found.map(|(place, path)| (rank + 1 == names.len(), place, rank, path)));
        }
        folders.sort_unstable();
        let mut files = BTreeMap::new();
        for (.., folder) in folders {
            for name in root.list(folder).unwrap_or_default() {
                let file = folder.join(&name);
                if file.extension().is_some_and(|extension| extension == "conf") {
                    files.entry(name).or_insert(file);
                }
            }
        }
        files.into_values()
    }
}

impl UnitSettings {
    fn read(&mut self, root: &Root, file: &Path) {
        self.add(&root.read_text(file).unwrap_or_default());
    }

    fn add(&mut self, text: &str) {
        let (mut applies, mut line) = (false, String::new());
        let parts = text.trim_start_matches('\u{feff}').lines().map(str::trim).chain([""]);
        for part in parts.filter(|part| !part.starts_with(['#', ';'])) {
            if let Some(start) = part.strip_suffix('\\') {
                line.extend([start, " "]);
                continue;
            }
            line.push_str(part);
            if line.starts_with('[') {
                applies = !["[Unit]", "[Install]"].contains(&&*line) && !line.starts_with("[X-");
            } else if let Some((key, value)) = line.split_once('=').filter(|_| applies) {
                self.set(key.trim(), value.trim());
            }
            line.clear();
        }
    }

    /// A list adds to the earlier ones, and an empty one resets them.
    fn set(&mut self, key: &str, value: &str) {
        let cpus = match key {
            "CPUAffinity" => &mut self.cpus.cpu_affinity,
            "AllowedCPUs" => &mut self.cpus.allowed_cpus,
            "Slice" => return self.slice = is_slice(value).then(|| value.to_owned()),
            _ => return,
        };
        let ranges = value.split([' ', '\t', ',', '"', '\'']).filter(|range| !range.is_empty());
        match ranges.collect::<Vec<_>>().join(",").parse::<CpuSet>() {
            Ok(more) if !more.is_empty() => *cpus |= &more,
            // `numa` follows the unit's memory policy, and shows in its threads once it runs.
            Err(_) if value != "numa" => {}
            _ => *cpus = CpuSet::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// Each file is `PATH: TEXT`, or `PATH -> TARGET`. Gives each unit's cgroup and two settings.
    fn read(files: &[&str]) -> Vec<String> {
        let top = tempfile::tempdir().unwrap();
        for file in files {
            let (path, content) = file.split_once(": ").or(file.split_once(" -> ")).unwrap();
            let (folder, name) = path.split_once('/').unwrap();
            let folder = if folder == "usr" { "usr/lib" } else { folder };
            let path = top.path().join(format!("{folder}/systemd/system/{name}"));
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            if file.contains(" -> ") {
                std::os::unix::fs::symlink(content, path).unwrap();
            } else {
                fs::write(path, content).unwrap();
            }
        }
        let found = UnitFiles::read(&Root::new(top.path()).unwrap());
        let units = found.units.iter();
        let units = units.map(|(at, it)| format!("{at} {}|{}", it.cpu_affinity, it.allowed_cpus));
        let common = Some(found.of_every_service).filter(|cpus| !cpus.is_empty());
        units.chain(common.map(|cpus| format!("all {cpus}"))).collect()
    }

    #[test]
    fn lists_add_up_until_an_empty_one_however_they_are_typed() {
        let cases = [
            ("[Service]\nCPUAffinity=2 3\nCPUAffinity = 6-7,\"9\"", "2-3,6-7,9"),
            ("\u{feff}[Service]\r\nCPUAffinity=1\r\nCPUAffinity=\r\nCPUAffinity=4\r\n", "4"),
            ("[Service]\nCPUAffinity=1 \\\n# 2\n 3\\", "1,3"),
            ("[Service]\nCPUAffinity=5\nCPUAffinity=many\n#CPUAffinity=6", "5"),
            ("[Service]\nCPUAffinity=5\nExecStart=a \\\nCPUAffinity=6\n[Unit]\nCPUAffinity=7", "5"),
            ("[Service]\nCPUAffinity=1\nCPUAffinity=numa\nCPUAffinity=2", "2"),
        ];
        for (text, expected) in cases {
            let found = read(&[&format!("etc/a.service: {text}")]);
            assert_eq!(found, [format!("system.slice/a.service {expected}|")], "{text}");
        }
    }

    #[test]
    fn the_first_file_of_a_name_counts_and_drop_ins_follow_in_order() {
        let found = read(&[
            "usr/a.service: [Service]\nCPUAffinity=1",
            "etc/a.service: [Service]\nCPUAffinity=2\nSlice=rt-low.slice",
            "usr/a.service.d/10.conf: [Service]\nCPUAffinity=3",
            "run/a.service.d/10.conf: [Service]\nCPUAffinity=4",
            "etc/a.service.d/20.conf.bak: [Service]\nCPUAffinity=5",
            "etc/alias.service -> /usr/lib/systemd/system/a.service",
            "etc/alias.service.d/30.conf: [Service]\nCPUAffinity=6",
            "usr/masked.service: [Service]\nCPUAffinity=7",
            "etc/masked.service -> /dev/null",
            "etc/removed.service.d/10.conf: [Service]\nCPUAffinity=7",
        ]);
        assert_eq!(found, ["rt.slice/rt-low.slice/a.service 2,4,6|"]);
    }

    #[test]
    fn slices_instances_and_prefixes_need_no_file_of_their_own() {
        let found = read(&[
            "usr/my-db@.service: [Service]\nExecStart=db",
            "etc/my-db@one.service.d/cpu.conf: [Service]\nAllowedCPUs=6",
            "etc/user.slice.d/cpu.conf: [Slice]\nAllowedCPUs=0-3",
            "etc/job-.slice.d/cpu.conf: [Slice]\nAllowedCPUs=2",
            "etc/job-a.slice: [Unit]",
            "etc/service.d/cpu.conf: [Service]\nCPUAffinity=0-1",
        ]);
        let expected = [
            "job.slice/job-a.slice |2",
            r"system.slice/system-my\x2ddb.slice/my-db@.service 0-1|",
            r"system.slice/system-my\x2ddb.slice/my-db@one.service |6",
            "user.slice |0-3",
            "all 0-1",
        ];
        assert_eq!(found, expected);
    }
}
