//! When cpuherd may not change cgroups: what is missing, and the line that would work.

use std::env;

use cpuherd_host::Barrier;

/// The arguments of this very call, quoted for a shell.
fn arguments() -> String {
    let arguments: Vec<_> =
        env::args_os().skip(1).map(|argument| quoted(&argument.to_string_lossy())).collect();
    arguments.join(" ")
}

fn quoted(word: &str) -> String {
    shlex::try_quote(word).map_or_else(|_| word.to_owned(), Into::into)
}

fn is_nspawn() -> bool {
    std::fs::read_to_string("/run/systemd/container")
        .is_ok_and(|name| name.trim() == "systemd-nspawn")
}

pub fn explain(barrier: &Barrier) -> String {
    // By its full path, since sudo has a PATH of its own.
    let program =
        env::current_exe().map_or("cpuherd".to_owned(), |path| quoted(&path.to_string_lossy()));
    let call = format!("{program} {}", arguments());
    let remedy = match barrier {
        Barrier::NotRoot => format!("Run it as root:\n  sudo {call}"),
        // systemd-nspawn mounts every v1 controller read-only, and has no option for it.
        Barrier::ReadOnly(_) if is_nspawn() => {
            "On the host, boot with cgroup v2, or make the machine's mounts writable:\n  \
             nsenter -m -p -t $(machinectl show -P Leader MACHINE) sh -c \
             'for p in $(findmnt -rno TARGET -t cgroup); do mount -o remount,bind,rw $p; done; \
             systemctl daemon-reexec'"
                .to_owned()
        }
        Barrier::ReadOnly(_) | Barrier::NotDelegated(_) => format!(
            "Start the container with cgroups of its own that it may write:\n  \
             docker run --privileged --cgroupns=private --user 0 IMAGE {call}"
        ),
        Barrier::NoCgroups => "Mount one:\n  sudo mount -t cgroup2 none /sys/fs/cgroup".to_owned(),
    };
    format!("{barrier}\n{remedy}")
}
