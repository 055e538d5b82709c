//! What `doctor` and `repair` read, as the command line directs.

use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use cpuherd_doctor::{Log, Node};
use cpuherd_host::{Given, Root};
use cpuherd_input::LARGEST_SETTINGS;
use cpuherd_kubelet::configuration::{self, Configuration};
use cpuherd_model::Files;

use crate::cli::Common;
use crate::{load, output};

/// Where the node's files are. `None` when `--topology` alone stands in for this host.
pub fn root(common: &Common) -> anyhow::Result<Option<Root>> {
    (common.root.is_some() || common.topology.is_none()).then(|| load::root(common)).transpose()
}

/// The node, with `given` in place of what would be looked for.
pub fn node(common: &Common, root: Option<&Root>, given: Given) -> anyhow::Result<Node> {
    let machine = match root.filter(|_| common.topology.is_none()).map(cpuherd_host::read_machine) {
        Some(Err(error)) if error.is_absent() => None,
        Some(machine) => Some(machine?),
        None => common.topology.is_some().then(|| load::machine(common)).transpose()?,
    };
    let Some(root) = root else {
        let Given { configuration, version, log, .. } = given;
        let version = version.or(log.as_ref().and_then(Log::version));
        return Ok(Node { machine, configuration, version, log, ..Node::default() });
    };
    let state_dir = common.state_dir.as_deref();
    Ok(cpuherd_host::gather(root, Given { machine, state_dir, ..given }))
}

/// The settings that the kubelet would start with.
pub fn configuration(
    common: &Common,
    root: Option<&Root>,
) -> anyhow::Result<Option<Configuration>> {
    let found = root.and_then(|root| configuration::discover(root));
    let Some(path) = &common.config else { return Ok(found) };
    let is_its_own = |found: &Configuration| {
        let own = found
            .flag("config")
            .zip(root)
            .and_then(|(own, root)| root.resolve(own).ok()?.canonicalize().ok());
        own.is_some() && own == path.canonicalize().ok()
    };
    // Naming the node's own file must not hide the flags and drop-ins that override it.
    if found.as_ref().is_some_and(is_its_own) {
        return Ok(found);
    }
    let alone = configuration::from_file(&load::name(path), &load::bytes(path, LARGEST_SETTINGS)?)?;
    Ok(Some(in_place_of(alone, found)))
}

/// A file says nothing of where the kubelet keeps its state, or of how it is run.
fn in_place_of(file: Configuration, found: Option<Configuration>) -> Configuration {
    match found {
        Some(Configuration { root_dir, unit, program, .. }) => {
            Configuration { root_dir, unit, program, ..file }
        }
        None => file,
    }
}

/// The settings once the file at `path` is rolled out. Flags and drop-ins still override it.
pub fn proposed(
    path: &Path,
    root: Option<&Root>,
    current: Option<&Configuration>,
) -> anyhow::Result<Configuration> {
    let bytes = load::bytes(path, LARGEST_SETTINGS)?;
    let alone = configuration::from_file(&load::name(path), &bytes)?;
    let discovered =
        root.and_then(|root| configuration::discover(root)).filter(|found| Some(found) == current);
    let overlay = root
        .zip(discovered)
        .and_then(|(root, found)| Some(Overlay { root, path: place_of(path, &found)?, bytes }));
    let layered = overlay.and_then(|overlay| configuration::discover(&overlay));
    Ok(layered.unwrap_or_else(|| in_place_of(alone, current.cloned())))
}

/// A `.conf` file is a drop-in of that name. Any other replaces the main file, if there is one.
fn place_of(proposed: &Path, found: &Configuration) -> Option<PathBuf> {
    let (main, drop_ins) =
        (found.flag("config").map(Path::new), found.flag("config-dir").map(Path::new));
    let name = proposed.file_name()?;
    let is_drop_in = proposed.extension().is_some_and(|kind| kind == "conf")
        && main.and_then(Path::file_name) != Some(name);
    match (main, drop_ins) {
        (_, Some(folder)) if is_drop_in => {
            let namesake = found.files.iter().find(|file| file.file_name() == Some(name));
            Some(namesake.cloned().unwrap_or_else(|| folder.join(name)))
        }
        (Some(file), _) => Some(file.to_owned()),
        (None, folder) => Some(folder?.join("99-proposed.conf")),
    }
}

/// A node's files, with one added or replaced.
struct Overlay<'a> {
    root: &'a Root,
    path: PathBuf,
    bytes: Vec<u8>,
}

impl Files for Overlay<'_> {
    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        if path == self.path { Ok(self.bytes.clone()) } else { Files::read(self.root, path) }
    }

    fn list(&self, folder: &Path) -> io::Result<Vec<String>> {
        let mut names = Files::list(self.root, folder)?;
        let added = self.path.file_name().filter(|_| self.path.parent() == Some(folder));
        names.extend(added.map(|name| name.to_string_lossy().into_owned()));
        names.sort_unstable();
        names.dedup();
        Ok(names)
    }

    fn read_link(&self, path: &Path) -> io::Result<PathBuf> {
        Files::read_link(self.root, path)
    }
}

/// The logs named on the command line, oldest first. `-` is standard input.
pub fn logs(paths: &[PathBuf]) -> anyhow::Result<Option<Log>> {
    let mut log = Log::default();
    for path in paths {
        let read = |log: &mut Log| {
            if path != "-" {
                return read_log(log, BufReader::new(File::open(path)?));
            }
            if io::stdin().is_terminal() {
                output::notice("reading standard input; end it with Ctrl-D");
            }
            read_log(log, io::stdin().lock())
        };
        read(&mut log).with_context(|| format!("cannot read {}", load::name(path)))?;
    }
    Ok((!paths.is_empty()).then_some(log))
}

/// A log that is not plain text must not pass for one without errors.
fn read_log(log: &mut Log, mut source: impl BufRead) -> anyhow::Result<()> {
    match source.fill_buf()? {
        [0x1f, 0x8b, ..] => bail!("it is compressed; pipe it through `zcat` into `--log -`"),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0xfd, b'7', b'z', ..] => {
            bail!("it is compressed; unpack it first")
        }
        [b'L', b'P', b'K', b'S', ..] => {
            bail!("it is a journal; pipe `journalctl --file FILE` into `--log -`")
        }
        // PowerShell saves what it redirects as UTF-16.
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => {
            Ok(log.read(encoding_rs_io::DecodeReaderBytes::new(source))?)
        }
        _ => Ok(log.read(source)?),
    }
}
