//! Whom a workload runs as.

use std::{env, fmt};

use anyhow::{Context, ensure};
use nix::unistd::{Gid, Uid};

use super::accounts::{self, Account};

#[derive(Clone, Debug)]
pub struct Identity {
    pub uid: Uid,
    pub gid: Gid,
    pub groups: Vec<Gid>,
    /// `None` for a number that the user database does not know.
    pub account: Option<Account>,
    /// Nobody named it: it is whoever called sudo.
    pub is_from_sudo: bool,
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.account {
            Some(account) => write!(f, "{}", account.name.display()),
            None => write!(f, "user {}", self.uid),
        }
    }
}

pub fn is_under_sudo() -> bool {
    env::var_os("SUDO_UID").is_some()
}

/// `--user`, or else whoever called sudo. `None` means staying who we are.
pub fn choose(flag: Option<&str>) -> anyhow::Result<Option<Identity>> {
    let caller = Uid::effective();
    let of_sudo = || {
        let uid = env::var("SUDO_UID").ok().filter(|uid| caller.is_root() && uid != "0")?;
        Some(env::var("SUDO_GID").map_or(uid.clone(), |gid| format!("{uid}:{gid}")))
    };
    let Some(named) = flag.map(String::from).or_else(of_sudo) else { return Ok(None) };
    let identity = find(&named)?;
    if caller.is_root() {
        return Ok(Some(Identity { is_from_sudo: flag.is_none(), ..identity }));
    }
    ensure!(identity.uid == caller, "only root can run a command as {named}; run it with sudo");
    Ok(None)
}

fn find(named: &str) -> anyhow::Result<Identity> {
    let (user, group) =
        named.split_once(':').map_or((named, None), |(user, group)| (user, Some(group)));
    let account = accounts::user(user)?;
    let uid = accounts::id(user).map(Uid::from_raw).or(account.as_ref().map(|account| account.uid));
    let uid = uid.with_context(|| format!("there is no user {user:?}; give a name or a number"))?;
    let gid = match group {
        Some(group) if let Some(gid) = accounts::id(group) => Gid::from_raw(gid),
        Some(group) => accounts::group(group)?
            .with_context(|| format!("there is no group {group:?}; give a name or a number"))?,
        None => account.as_ref().map_or(Gid::from_raw(uid.as_raw()), |account| account.gid),
    };
    let mut groups = account.as_ref().map_or(Ok(Vec::new()), accounts::groups_of)?;
    groups.retain(|&other| other != gid);
    groups.insert(0, gid);
    Ok(Identity { uid, gid, groups, account, is_from_sudo: false })
}
