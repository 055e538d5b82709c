//! Users and groups, from the host's own `getent`.
//!
//! The C library would load the host's NSS modules, which crash a static program. `getent` asks the
//! same sources, sssd and LDAP included. A system without it has no NSS either, only the files.

use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::process::{Command, Stdio};

use anyhow::{Context, bail};
use nix::unistd::{Gid, Uid};

/// The caller's `PATH` is for the command, and may lack the system's folders.
const GETENT: [&str; 3] = ["/usr/bin/getent", "/bin/getent", "getent"];
/// The exit statuses of `getent`. musl's does not know `initgroups`.
const UNKNOWN_DATABASE: i32 = 1;
const NOT_FOUND: i32 = 2;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Account {
    pub name: OsString,
    pub uid: Uid,
    pub gid: Gid,
    pub home: OsString,
}

/// A user or group id. All ones is none: it tells the kernel to leave the command root.
pub fn id(text: impl AsRef<[u8]>) -> Option<u32> {
    str::from_utf8(text.as_ref()).ok()?.parse().ok().filter(|&id| id != u32::MAX)
}

/// `key` is a name or a number.
pub fn user(key: &str) -> anyhow::Result<Option<Account>> {
    let found = match getent("passwd", key.as_ref())? {
        // A directory may spell the name in its own way.
        Some(answer) => accounts(&answer).next(),
        None => accounts(&file("/etc/passwd")?).find(|account| match id(key) {
            Some(uid) => account.uid.as_raw() == uid,
            None => account.name == key,
        }),
    };
    Ok(found.filter(|account| !is_numeric(key) || id(key) == Some(account.uid.as_raw())))
}

/// `getent` reads more as a number than [`id`] does, and wraps what is too large.
fn is_numeric(key: &str) -> bool {
    key.trim_start().trim_start_matches(['+', '-']).bytes().all(|c| c.is_ascii_digit())
}

pub fn group(name: &str) -> anyhow::Result<Option<Gid>> {
    let found = match getent("group", name.as_ref())? {
        Some(answer) => groups(&answer).next().map(|group| group.gid),
        None => groups(&file("/etc/group")?).find(|it| it.name == name.as_bytes()).map(|it| it.gid),
    };
    Ok(found.filter(|_| !is_numeric(name)))
}

/// The groups that list `account` as a member.
pub fn groups_of(account: &Account) -> anyhow::Result<Vec<Gid>> {
    let name = account.name.as_bytes();
    Ok(match getent("initgroups", &account.name)? {
        Some(answer) => {
            let ids = answer.strip_prefix(name).unwrap_or_default().split(u8::is_ascii_whitespace);
            ids.filter_map(id).map(Gid::from_raw).collect()
        }
        None => groups(&file("/etc/group")?).filter(|it| it.has(name)).map(|it| it.gid).collect(),
    })
}

/// Empty if there is no such entry, and `None` if `getent` cannot be asked.
fn getent(database: &str, key: &OsStr) -> anyhow::Result<Option<Vec<u8>>> {
    if key.is_empty() || key.as_bytes().starts_with(b"-") {
        return Ok(Some(Vec::new()));
    }
    for program in GETENT {
        let asked = Command::new(program).arg(database).arg(key).stdin(Stdio::null()).output();
        let output = match asked {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            asked => asked.with_context(|| format!("cannot run {program}"))?,
        };
        return match output.status.code() {
            Some(0 | NOT_FOUND) => Ok(Some(output.stdout)),
            Some(UNKNOWN_DATABASE) => Ok(None),
            _ => bail!(
                "`getent {database} {}` failed with {}\nCheck the sources in /etc/nsswitch.conf.",
                key.display(),
                output.status
            ),
        };
    }
    Ok(None)
}

fn file(path: &str) -> anyhow::Result<Vec<u8>> {
    match std::fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        read => read.with_context(|| format!("cannot read {path}")),
    }
}

fn entries(text: &[u8]) -> impl Iterator<Item = Vec<&[u8]>> {
    let lines = text.split(|&byte| byte == b'\n').filter(|line| !line.starts_with(b"#"));
    lines.map(|line| line.split(|&byte| byte == b':').collect())
}

fn accounts(passwd: &[u8]) -> impl Iterator<Item = Account> {
    entries(passwd).filter_map(|fields| {
        let [name, _, uid, gid, _, home, ..] = fields[..] else { return None };
        Some(Account {
            name: OsStr::from_bytes(name).into(),
            uid: Uid::from_raw(id(uid)?),
            gid: Gid::from_raw(id(gid)?),
            home: OsStr::from_bytes(home).into(),
        })
    })
}

struct UnixGroup<'a> {
    name: &'a [u8],
    gid: Gid,
    members: &'a [u8],
}

impl UnixGroup<'_> {
    fn has(&self, user: &[u8]) -> bool {
        self.members.split(|&byte| byte == b',').any(|member| member.trim_ascii() == user)
    }
}

fn groups(text: &[u8]) -> impl Iterator<Item = UnixGroup<'_>> {
    entries(text).filter_map(|fields| {
        let [name, _, gid, members, ..] = fields[..] else { return None };
        Some(UnixGroup { name, gid: Gid::from_raw(id(gid)?), members })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn root_is_found_by_name_and_number_and_by_nothing_else() {
        for key in ["root", "0"] {
            assert_eq!(user(key).unwrap().unwrap().uid, Uid::from_raw(0), "{key}");
        }
        for key in ["", "-0", "--help", "4294967296", "4294967295", " 0", "no such user"] {
            assert_eq!(user(key).unwrap(), None, "{key:?}");
            assert_eq!(group(key).unwrap(), None, "{key:?}");
        }
        assert_eq!(group("root").unwrap(), Some(Gid::from_raw(0)));
    }

    #[test]
    fn a_damaged_line_hides_no_other() {
        let passwd = b"#a:x:1:1::/:\nshort:x\nb:x:-1:1::/:\nc:x:7:8:\xff:/home/\xe9:/bin/sh";
        let found: Vec<_> = accounts(passwd).map(|it| (it.uid.as_raw(), it.home)).collect();
        assert_eq!(found, [(7, OsStr::from_bytes(b"/home/\xe9").into())]);
        let listed = groups(b"a:x:1:cc,d\nb:x:2:d,c\nc:x:3:\nbad").filter(|group| group.has(b"c"));
        assert_eq!(listed.map(|group| group.gid.as_raw()).collect::<Vec<_>>(), [2]);
    }
}
