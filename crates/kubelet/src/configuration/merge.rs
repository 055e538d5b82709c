//! Merges `--config`, the files of `--config-dir` and the flags, in the kubelet's order.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use super::flag_keys::{Form, key_of};
use super::locate::Launch;
use super::reader::Reader;
use super::{
    Configuration, DEFAULT_ROOT_DIR, Distribution, FaultKind, Flag, Origin, Overridden, flags,
    leaves,
};

const KIND: &str = "KubeletConfiguration";
const API_VERSION: &str = "kubelet.config.k8s.io/v1beta1";
const EVICTION: &str = "evictionHard";

/// Where each value of a patch is written, by its path.
type Origins<'a> = &'a dyn Fn(&str) -> Origin;

struct Merger<'a> {
    reader: Reader<'a>,
    effective: Value,
    origins: BTreeMap<String, Origin>,
    overridden: Vec<Overridden>,
}

pub fn configuration(mut reader: Reader, launch: Launch) -> Configuration {
    let flags = flags::parse(&mut reader, launch.arguments);
    let path = |name: &str| {
        let flag = flags.iter().rfind(|flag| flag.name == name)?;
        Some((Path::new(flag.value.as_deref().filter(|path| !path.is_empty())?), &flag.origin))
    };
    let effective = json!({});
    let mut merger = Merger { reader, effective, origins: BTreeMap::new(), overridden: Vec::new() };
    if let Some((file, origin)) = path("config") {
        merger.file(file, origin);
        merger.default_evictions();
    }
    if let Some((folder, origin)) = path("config-dir") {
        merger.forget_empty_enforcement();
        for file in drop_ins(&mut merger.reader, folder, origin, &launch.copies) {
            merger.file(&file, origin);
        }
    }
    merger.defaults();
    merger.flags(&flags);

    let Merger { reader, mut effective, mut origins, overridden } = merger;
    // These may carry credentials, and the result gets pasted into tickets.
    if let Some(headers) = effective.get_mut("staticPodURLHeader").and_then(Value::as_object_mut) {
        headers.values_mut().for_each(|value| *value = json!(["(hidden)"]));
    }
    let keys = leaves(&effective);
    origins.retain(|key, _| keys.contains_key(key));
    Configuration {
        distribution: launch.distribution.unwrap_or_else(|| Distribution::of(&reader, &effective)),
        root_dir: path("root-dir").map_or(DEFAULT_ROOT_DIR.into(), |(folder, _)| folder.into()),
        unit: launch.unit,
        program: launch.program,
        effective,
        origins,
        overridden,
        flags,
        deletions: reader.deletions,
        files: reader.read,
        faults: reader.faults,
        notes: reader.notes,
    }
}

impl Merger<'_> {
    fn file(&mut self, path: &Path, named_by: &Origin) {
        let bytes = self.reader.bytes(path, Some(named_by));
        let Some(document) = bytes.and_then(|bytes| self.reader.document(path, &bytes)) else {
            return;
        };
        let origin = |key: &str| Origin::at(path, document.lines.get(key).copied());
        let mut settings = document.value.as_object().cloned().unwrap_or_default();
        let [kind, version] =
            ["kind", "apiVersion"].map(|key| settings.remove(key).unwrap_or_default());
        let header = format!("begin it with `apiVersion: {API_VERSION}` and `kind: {KIND}`");
        let mut malformed = |key, cause: String, remedy: &str| {
            self.reader.fault(FaultKind::Malformed, origin(key), cause, remedy);
        };
        match (kind.as_str(), version.as_str()) {
            (Some(KIND), Some(API_VERSION)) => {}
            (Some(KIND), Some(other)) => {
                malformed("apiVersion", format!("the kubelet does not know {other}"), &header);
            }
            (Some(KIND) | None, _) => {
                malformed("kind", "it lacks its kind or apiVersion".into(), &header);
            }
            (Some(other), _) => {
                let cause = format!("this is a {other}, not a {KIND}");
                return malformed("kind", cause, "name the file with the kubelet's settings");
            }
        }
        self.patch(settings, &origin);
    }

    /// They come with `--config`, before any drop-in. Without that flag there are none.
    fn default_evictions(&mut self) {
        let given = &self.effective[EVICTION];
        if given.is_null() || self.effective["mergeDefaultEvictionSettings"] == true {
            let defaults = [
                ("memory.available", "100Mi"),
                ("nodefs.available", "10%"),
                ("nodefs.inodesFree", "5%"),
                ("imagefs.available", "15%"),
                ("imagefs.inodesFree", "5%"),
            ];
            let missing = defaults.into_iter().filter(|(signal, _)| given[signal].is_null());
            self.set(EVICTION, missing.collect(), &Origin::by_default());
        }
    }

    /// The kubelet turns its settings back into JSON to patch them, which loses an empty list.
    fn forget_empty_enforcement(&mut self) {
        const KEY: &str = "enforceNodeAllocatable";
        if let Some(origin) = self.origins.get(KEY).filter(|_| self.effective[KEY] == json!([])) {
            let note = format!("{origin}: with --config-dir an empty {KEY} is lost; write [none]");
            self.reader.notes.push(note);
            self.set(KEY, Value::Null, &Origin::by_default());
        }
    }

    /// Those of the resource settings. In a file, a zero or an empty text asks for the default.
    fn defaults(&mut self) {
        let defaults = [
            ("cgroupsPerQOS", json!(true)),
            ("cpuCFSQuota", json!(true)),
            ("cpuCFSQuotaPeriod", json!("100ms")),
            ("cpuManagerPolicy", json!("none")),
            ("cpuManagerReconcilePeriod", json!("10s")),
            ("enforceNodeAllocatable", json!(["pods"])),
            (EVICTION, json!({})),
            ("failSwapOn", json!(true)),
            ("maxPods", json!(110)),
            ("memoryManagerPolicy", json!("None")),
            ("podPidsLimit", json!(-1)),
            ("topologyManagerPolicy", json!("none")),
            ("topologyManagerScope", json!("container")),
        ];
        for (key, default) in defaults {
            let given = &self.effective[key];
            if given.is_null() || given == "" || given == "0s" || given == 0 {
                self.origins.remove(key);
                self.set(key, default, &Origin::by_default());
            }
        }
    }

    /// A flag replaces a file's whole list or map, except for feature gates. Given again, it adds.
    fn flags(&mut self, flags: &[Flag]) {
        let mut given = BTreeSet::new();
        for flag in flags {
            let Some((key, form)) = key_of(&flag.name) else { continue };
            let Some(mut value) = form.read(flag.value.as_deref()) else {
                let cause =
                    format!("{:?} cannot be parsed", flag.value.as_deref().unwrap_or_default());
                let remedy = format!("give it {}", form.example());
                self.reader.fault(FaultKind::Flag, flag.origin.clone(), cause, remedy);
                continue;
            };
            match (given.insert(key), &mut value, &self.effective[key]) {
                (true, Value::Object(new), Value::Object(old)) if form != Form::Gates => {
                    for name in old.keys() {
                        new.entry(name).or_insert(Value::Null);
                    }
                }
                (false, Value::Array(new), Value::Array(old)) => {
                    new.splice(..0, old.iter().cloned());
                    self.origins.remove(key);
                }
                _ => {}
            }
            self.set(key, value, &flag.origin);
        }
    }

    fn set(&mut self, path: &str, value: Value, origin: &Origin) {
        if let Value::Object(patch) = path.rsplit('.').fold(value, |inner, key| json!({key: inner}))
        {
            self.patch(patch, &|_| origin.clone());
        }
    }

    fn patch(&mut self, patch: Map<String, Value>, origins: Origins) {
        let mut effective = self.effective.take();
        self.merge(&mut effective, patch, "", origins);
        self.effective = effective;
    }

    /// A JSON merge patch: maps merge, null removes, and anything else replaces.
    fn merge(
        &mut self,
        into: &mut Value,
        patch: Map<String, Value>,
        prefix: &str,
        origins: Origins,
    ) {
        if !into.is_object() {
            *into = json!({});
        }
        let Value::Object(into) = into else { return };
        for (name, value) in patch {
            let key = format!("{prefix}{name}");
            let earlier = self.origins.insert(key.clone(), origins(&key));
            if let Value::Object(patch) = value {
                self.merge(
                    into.entry(name).or_insert(Value::Null),
                    patch,
                    &format!("{key}."),
                    origins,
                );
                continue;
            }
            let lost = into.remove(&name).filter(|lost| *lost != value);
            if let (Some(value), Some(origin)) = (lost, earlier.filter(|origin| !origin.default))
                && !key.starts_with("staticPodURLHeader")
            {
                self.overridden.push(Overridden { by: origins(&key), key, value, origin });
            }
            into.extend((!value.is_null()).then_some((name, value)));
        }
    }
}

/// The `.conf` files below `folder`, in the kubelet's order. Where a copy is about to be replaced
/// by a source that differs, that source takes its place.
fn drop_ins(
    reader: &mut Reader,
    folder: &Path,
    named_by: &Origin,
    copies: &[(PathBuf, PathBuf)],
) -> Vec<PathBuf> {
    if let Err(error) = reader.files.list(folder) {
        reader.failed(folder, &error, Some(named_by));
    }
    let mut files: BTreeMap<_, _> =
        below(reader, folder).into_iter().map(|p| (p.clone(), p)).collect();
    for (copy, source) in copies.iter().filter(|(_, source)| reader.exists(source)) {
        let stale =
            files.extract_if(.., |place, _| place.starts_with(copy)).collect::<BTreeMap<_, _>>();
        let sources = if reader.files.list(source).is_ok() {
            below(reader, source)
        } else {
            vec![source.clone()]
        };
        for file in sources {
            let place: PathBuf =
                copy.iter().chain(file.strip_prefix(source).unwrap_or(&file)).collect();
            let is_current = stale.contains_key(&place)
                && reader.files.read(&place).ok() == reader.files.read(&file).ok();
            files.insert(place.clone(), if is_current { place } else { file });
        }
    }
    let mut counted = Vec::new();
    for (place, file) in files {
        if place.as_os_str().as_encoded_bytes().ends_with(b".conf") {
            counted.push(file);
        } else {
            reader.notes.push(format!("{} is ignored: drop-ins end in .conf", file.display()));
        }
    }
    counted
}

/// Like the kubelet, it does not follow links to folders.
fn below(reader: &Reader, folder: &Path) -> Vec<PathBuf> {
    let entry = |path: PathBuf| {
        let is_folder = reader.files.read_link(&path).is_err() && reader.files.list(&path).is_ok();
        if is_folder { below(reader, &path) } else { vec![path] }
    };
    reader.list(folder).into_iter().flat_map(|name| entry(folder.join(name))).collect()
}
