//! A gzipped tar of files, folders and links. One that is read may come from anybody.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, symlink};
use std::path::{Component, Path, PathBuf};

use flate2::Compression;
use flate2::bufread::GzDecoder;
use flate2::write::GzEncoder;
use tar::{EntryType, Header};

/// These are far above any real snapshot.
const MOST_CONTENT: u64 = 128 << 20;
const MOST_ENTRIES: usize = 250_000;
/// Both for what precedes an entry's content, with its long names, and for the padding at the end.
const MOST_HEADER: u64 = 64 << 10;
/// For the whole stream.
const MOST_BYTES: u64 = 512 << 20;
/// How many names a path may have.
pub(super) const DEEPEST: usize = 100;

pub(super) enum Entry {
    File(Vec<u8>),
    Folder,
    /// With its target, as it is written.
    Link(PathBuf),
}

/// Each path is relative, and has no `.` or `..`.
#[derive(Default)]
pub(super) struct Archive(pub BTreeMap<PathBuf, Entry>);

/// `path` from the top of an archive. As at `/`, a `..` at the top stays there.
pub(super) fn from_top(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut reached, part| {
        match part {
            Component::Normal(name) => reached.push(name),
            Component::ParentDir => drop(reached.pop()),
            _ => {}
        }
        reached
    })
}

fn refusal(why: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, why)
}

fn too_large() -> io::Error {
    refusal("it holds far more than a snapshot does")
}

/// Fails once it has read more than `allowance` says, which its user keeps changing.
struct Metered<'a, R> {
    source: R,
    allowance: &'a Cell<u64>,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        self.allowance.set(self.allowance.get().checked_sub(count as u64).ok_or_else(too_large)?);
        Ok(count)
    }
}

/// Gives `visit` each entry by its path, until that returns false.
fn each_entry(
    file: &Path,
    mut visit: impl FnMut(PathBuf, Entry) -> io::Result<bool>,
) -> io::Result<()> {
    let (in_all, for_now) = (Cell::new(MOST_BYTES), Cell::new(MOST_HEADER));
    let source = GzDecoder::new(BufReader::new(File::open(file)?));
    let source = Metered { source: Metered { source, allowance: &in_all }, allowance: &for_now };
    let (mut archive, mut room) = (tar::Archive::new(source), MOST_CONTENT);
    for (count, entry) in archive.entries()?.enumerate() {
        let mut entry = entry?;
        room = room
            .checked_sub(entry.size())
            .filter(|_| count < MOST_ENTRIES)
            .ok_or_else(too_large)?;
        for_now.set(entry.size() + MOST_HEADER);
        let path = entry.path()?.into_owned();
        if path.components().any(|part| part == Component::ParentDir) {
            return Err(refusal("a path in it has `..`"));
        }
        let content = match entry.header().entry_type() {
            EntryType::Directory => Entry::Folder,
            EntryType::Symlink => Entry::Link(entry.link_name()?.unwrap_or_default().into_owned()),
            EntryType::Regular => {
                let mut bytes = Vec::new();
                entry.read_to_end(&mut bytes)?;
                Entry::File(bytes)
            }
            _ => continue,
        };
        if !visit(from_top(&path), content)? {
            return Ok(());
        }
    }
    // Only reading to the end checks the archive's checksum.
    io::copy(&mut archive.into_inner(), &mut io::sink()).map(drop)
}

impl Archive {
    /// Reads all of it into memory, so that nothing is written of one that is refused.
    pub fn read(file: &Path) -> io::Result<Self> {
        let (mut entries, mut path_bytes) = (BTreeMap::new(), 0);
        each_entry(file, |path, entry| {
            if path.iter().count() > DEEPEST {
                return Err(refusal("its folders are nested far deeper than a snapshot's"));
            }
            // The folders that a path implies count too.
            for folder in path.ancestors().skip(1) {
                match entries.get(folder) {
                    Some(Entry::Folder) => break,
                    Some(_) => return Err(refusal("it has entries below a link or a file")),
                    None => drop(entries.insert(folder.to_owned(), Entry::Folder)),
                }
                path_bytes += folder.as_os_str().len() as u64;
            }
            path_bytes += path.as_os_str().len() as u64;
            let is_folder = matches!(entry, Entry::Folder);
            match entries.insert(path, entry) {
                Some(Entry::Folder) if !is_folder => {
                    Err(refusal("it has a folder and a file of one name"))
                }
                _ if entries.len() > MOST_ENTRIES || path_bytes > MOST_CONTENT => Err(too_large()),
                _ => Ok(true),
            }
        })?;
        entries.remove(Path::new(""));
        Ok(Self(entries))
    }

    /// Whether `file` is an archive with an entry at `path`, even if it is damaged after that.
    pub fn has(file: &Path, path: &Path) -> bool {
        let mut is_found = false;
        let search = each_entry(file, |name, _| {
            is_found = name == from_top(path);
            Ok(!is_found)
        });
        search.is_ok() && is_found
    }

    /// Only the owner of what it makes can read it, and no link leads out of `folder`.
    pub fn unpack(&self, folder: &Path) -> io::Result<()> {
        // In this order a folder comes before what it holds.
        self.0.iter().try_for_each(|(path, entry)| match entry {
            Entry::Folder => DirBuilder::new().mode(0o700).create(folder.join(path)),
            Entry::File(bytes) => {
                let mut options = fs::OpenOptions::new();
                options
                    .write(true)
                    .create_new(true)
                    .mode(0o600)
                    .open(folder.join(path))?
                    .write_all(bytes)
            }
            Entry::Link(target) => symlink(confined(path, target), folder.join(path)),
        })
    }

    pub fn write(&self, to: impl Write) -> io::Result<()> {
        let mut archive = tar::Builder::new(GzEncoder::new(to, Compression::default()));
        for (path, entry) in &self.0 {
            let (kind, mode, content): (_, _, &[u8]) = match entry {
                Entry::File(bytes) => (EntryType::Regular, 0o600, bytes),
                Entry::Folder => (EntryType::Directory, 0o700, &[]),
                Entry::Link(_) => (EntryType::Symlink, 0o777, &[]),
            };
            let mut header = Header::new_gnu();
            header.set_entry_type(kind);
            header.set_mode(mode);
            header.set_size(content.len() as u64);
            match entry {
                Entry::Link(target) => archive.append_link(&mut header, path, target)?,
                _ => archive.append_data(&mut header, path, content)?,
            }
        }
        archive.into_inner()?.finish()?.flush()
    }
}

/// A target that leads to the same place inside the archive, even when the kernel follows it.
fn confined(link: &Path, target: &Path) -> PathBuf {
    // This marks a masked unit.
    if target == Path::new("/dev/null") {
        return target.into();
    }
    let folder = link.parent().unwrap_or(link);
    let to_top: PathBuf = [Component::CurDir]
        .into_iter()
        .chain(folder.iter().map(|_| Component::ParentDir))
        .collect();
    to_top.join(from_top(&folder.join(target)))
}
