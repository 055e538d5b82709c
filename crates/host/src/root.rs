//! Files under `--root`. Paths are absolute as the node sees them, and links resolve inside it.
//!
//! Links are followed here and not by `openat2`, which the kernels of cgroup v1 hosts lack.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Component, Path, PathBuf};

use cpuherd_model::{Files, OneLine};
use cpuherd_node::Fault;
use rustix::fs::OFlags;
use rustix::io::Errno;

/// The kernel's own limit for one path.
const MOST_LINKS: u32 = 40;
/// Anything larger, such as a log, is for [`Root::open`].
const LARGEST_FILE: u64 = 64 << 20;

/// The folder that stands for `/`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Root(PathBuf);

#[derive(Debug, thiserror::Error)]
#[error("cannot {action} {}: {cause}", OneLine(path.display()))]
pub struct FileError {
    pub action: &'static str,
    /// As the caller can open it: with the root in front.
    pub path: PathBuf,
    pub cause: io::Error,
}

impl From<FileError> for Fault {
    fn from(FileError { action, path, cause }: FileError) -> Self {
        Self::io(action, path, &cause)
    }
}

impl FileError {
    /// Whether there is simply no such file.
    pub fn is_absent(&self) -> bool {
        matches!(self.cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
    }
}

impl Root {
    /// This host's own `/`.
    pub fn host() -> Self {
        Self("/".into())
    }

    pub fn new(folder: &Path) -> Result<Self, FileError> {
        // The `.` makes the kernel refuse anything but a folder.
        fs::metadata(folder.join("."))
            .and_then(|_| folder.canonicalize())
            .map(Self)
            .map_err(|cause| FileError { action: "use the root", path: folder.into(), cause })
    }

    pub fn is_host(&self) -> bool {
        self.0.parent().is_none()
    }

    /// Whether it is the running host's `/`, perhaps as a pod with the host's processes mounts it.
    pub fn is_live(&self) -> bool {
        self.is_host() || self.has_our_processes()
    }

    /// Whether the ids in its `/proc` mean the same threads to this process's system calls.
    pub(crate) fn has_our_processes(&self) -> bool {
        let own = PathBuf::from(std::process::id().to_string());
        self.read_link("/proc/self").is_ok_and(|process| process == own)
    }

    /// `path` with the root in front, for messages. To open it, use [`Root::resolve`].
    pub fn shown(&self, path: impl AsRef<Path>) -> PathBuf {
        self.0.join(path.as_ref().strip_prefix("/").unwrap_or(path.as_ref()))
    }

    /// Where `path` really is, for use with `std::fs`. It need not exist.
    pub fn resolve(&self, path: impl AsRef<Path>) -> Result<PathBuf, FileError> {
        self.attempt("follow", path.as_ref(), Ok)
    }

    /// `path` as the node sees it, with no link or `..` left. It need not exist.
    pub fn canonical(&self, path: impl AsRef<Path>) -> Result<PathBuf, FileError> {
        self.without_links(path.as_ref()).map_err(|cause| self.error("follow", path, cause))
    }

    pub fn exists(&self, path: impl AsRef<Path>) -> bool {
        self.resolve(path).is_ok_and(|real| real.exists())
    }

    /// Opens a regular file for reading. A pipe or a device, which could block, is refused.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<File, FileError> {
        let path = path.as_ref();
        // This host's kernel has neither in these folders, from which a command reads hundreds.
        if self.is_host() && (path.starts_with("/sys") || path.starts_with("/proc/sys")) {
            return self.attempt("read", path, File::open);
        }
        self.attempt("read", path, |real| match fs::metadata(&real)?.file_type() {
            kind if kind.is_file() => File::open(real),
            kind if kind.is_dir() => Err(Errno::ISDIR.into()),
            _ => Err(io::Error::other("it is not a regular file")),
        })
    }

    pub fn read(&self, path: impl AsRef<Path>) -> Result<Vec<u8>, FileError> {
        // Room for a file of sysfs, which then takes one call to read.
        let mut bytes = Vec::with_capacity(1024);
        match self.open(&path)?.take(LARGEST_FILE + 1).read_to_end(&mut bytes) {
            Ok(size) if size as u64 <= LARGEST_FILE => Ok(bytes),
            Ok(_) => Err(self.error("read", path, Errno::FBIG.into())),
            Err(cause) => Err(self.error("read", path, cause)),
        }
    }

    /// The text of a kernel file, without the white space and NUL bytes around it.
    pub fn read_text(&self, path: impl AsRef<Path>) -> Result<String, FileError> {
        let padding = |c: char| c.is_ascii_whitespace() || c == '\0';
        Ok(String::from_utf8_lossy(&self.read(path)?).trim_matches(padding).to_owned())
    }

    /// Like [`Root::read_text`], but an absent file is `None`.
    pub fn read_optional(&self, path: impl AsRef<Path>) -> Result<Option<String>, FileError> {
        match self.read_text(path) {
            Err(error) if error.is_absent() => Ok(None),
            result => result.map(Some),
        }
    }

    /// The names in a folder, sorted.
    pub fn list(&self, folder: impl AsRef<Path>) -> Result<Vec<String>, FileError> {
        self.attempt("list", folder.as_ref(), |real| {
            let mut names = fs::read_dir(real)?
                .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
                .collect::<io::Result<Vec<_>>>()?;
            names.sort_unstable();
            Ok(names)
        })
    }

    /// Where a symbolic link points, as it is written.
    pub fn read_link(&self, path: impl AsRef<Path>) -> Result<PathBuf, FileError> {
        let path = path.as_ref();
        let folder = self.resolve(path.parent().unwrap_or(path))?;
        fs::read_link(folder.join(path.file_name().unwrap_or_default()))
            .map_err(|cause| self.error("read the link", path, cause))
    }

    /// Writes a kernel file. It is never created, so a missing controller shows up as an error.
    pub fn write(&self, path: impl AsRef<Path>, value: &str) -> Result<(), FileError> {
        self.attempt("write", path.as_ref(), |real| {
            let never_wait = OFlags::NONBLOCK.bits().cast_signed();
            let mut options = File::options();
            options.write(true).truncate(true).custom_flags(never_wait);
            options.open(real)?.write_all(value.as_bytes())
        })
    }

    pub(crate) fn error(
        &self,
        action: &'static str,
        path: impl AsRef<Path>,
        cause: io::Error,
    ) -> FileError {
        FileError { action, path: self.shown(path), cause }
    }

    fn attempt<T>(
        &self,
        action: &'static str,
        path: &Path,
        operation: impl FnOnce(PathBuf) -> io::Result<T>,
    ) -> Result<T, FileError> {
        let inside = if self.is_host() { Ok(path.to_owned()) } else { self.without_links(path) };
        inside
            .and_then(|inside| operation(self.shown(inside)))
            .map_err(|cause| self.error(action, path, cause))
    }

    fn without_links(&self, path: &Path) -> io::Result<PathBuf> {
        let (mut reached, mut links_left) = (PathBuf::from("/"), MOST_LINKS);
        self.walk(&mut reached, path, &mut links_left)?;
        Ok(reached)
    }

    fn walk(&self, reached: &mut PathBuf, path: &Path, links_left: &mut u32) -> io::Result<()> {
        for component in path.components() {
            match component {
                Component::RootDir => *reached = "/".into(),
                Component::ParentDir => drop(reached.pop()),
                Component::CurDir | Component::Prefix(_) => {}
                Component::Normal(name) => {
                    reached.push(name);
                    // Whatever keeps this from being read as a link also shows when it is opened.
                    if let Ok(target) = fs::read_link(self.shown(&reached)) {
                        *links_left = links_left.checked_sub(1).ok_or(Errno::LOOP)?;
                        reached.pop();
                        self.walk(reached, &target, links_left)?;
                    }
                }
            }
        }
        Ok(())
    }
}

impl Files for Root {
    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        Root::read(self, path).map_err(|error| error.cause)
    }

    fn list(&self, folder: &Path) -> io::Result<Vec<String>> {
        Root::list(self, folder).map_err(|error| error.cause)
    }

    fn read_link(&self, path: &Path) -> io::Result<PathBuf> {
        Root::read_link(self, path).map_err(|error| error.cause)
    }
}
