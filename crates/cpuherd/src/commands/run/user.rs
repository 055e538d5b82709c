//! Whom a workload runs as.

use std::env;
use std::ffi::CString;

use anyhow::{Context, ensure};
use nix::unistd::{Gid, Group, Uid, User, getgrouplist};

#[derive(Clone, Debug)]
pub struct Identity {
    pub uid: Uid,
    pub gid: Gid,
    pub groups: Vec<Gid>,
    /// `None` for a number that the user database does not know.
    pub account: Option<User>,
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
        return Ok(Some(identity));
    }
    ensure!(identity.uid == caller, "only root can run a command as {named}; run it with sudo");
    Ok(None)
}

fn find(named: &str) -> anyhow::Result<Identity> {
    let (user, group) =
        named.split_once(':').map_or((named, None), |(user, group)| (user, Some(group)));
    // All ones tells the kernel to leave an id as it is, which would leave the command root.
    let number = |text: &str| text.parse().ok().filter(|&id| id != u32::MAX);
    let (uid, account) = if let Some(uid) = number(user).map(Uid::from_raw) {
        (uid, User::from_uid(uid)?)
    } else {
        let account = User::from_name(user)?
            .with_context(|| format!("there is no user {user:?}; give a name or a number"))?;
        (account.uid, Some(account))
    };
    let gid = match group {
        Some(group) => match number(group) {
            Some(gid) => Gid::from_raw(gid),
            None => {
                Group::from_name(group)?
                    .with_context(|| {
                        format!("there is no group {group:?}; give a name or a number")
                    })?
                    .gid
            }
        },
        None => account.as_ref().map_or(Gid::from_raw(uid.as_raw()), |account| account.gid),
    };
    let groups = match &account {
        Some(account) => getgrouplist(&CString::new(account.name.as_str())?, gid)?,
        None => vec![gid],
    };
    Ok(Identity { uid, gid, groups, account })
}
