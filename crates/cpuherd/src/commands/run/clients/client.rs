//! Recognises a call of a client in a command line.

use std::path::Path;

use super::podman;

/// Programs that run the rest of their arguments.
const WRAPPERS: &[&str] = &[
    "chrt", "command", "doas", "env", "exec", "ionice", "nice", "nohup", "numactl", "setsid",
    "stdbuf", "sudo", "taskset", "time", "timeout",
];
const SHELLS: &[&str] = &["ash", "bash", "dash", "ksh", "sh", "zsh"];
/// A shell's words that come before a command.
const KEYWORDS: &[&str] = &["!", "{", "do", "elif", "else", "if", "then", "until", "while"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClientKind {
    /// It has Docker's commands and flags.
    Docker,
    Podman,
    SystemdRun,
    Systemctl,
    Virsh,
    Other,
}

struct Program {
    names: &'static [&'static str],
    kind: ClientKind,
    /// The subcommands that start work. With none, every call does.
    verbs: &'static [&'static str],
    /// The flags before the subcommand whose value may be the next word.
    valued_flags: &'static str,
}

const CONTAINER_VERBS: &[&str] =
    &["run", "create", "start", "restart", "exec", "build", "buildx", "compose", "play"];
/// These only group the verbs, as in `docker container run`.
const NOUNS: &[&str] = &["container", "image", "builder", "pod", "kube", "task", "tasks"];

const PROGRAMS: &[Program] = &[
    Program {
        names: &["docker", "nerdctl"],
        kind: ClientKind::Docker,
        verbs: CONTAINER_VERBS,
        valued_flags: "-H --host -c --context --config -l --log-level --tlscacert --tlscert \
                       --tlskey -n --namespace -a --address --snapshotter --cgroup-manager",
    },
    Program {
        names: &["podman", "podman-remote"],
        kind: ClientKind::Podman,
        verbs: CONTAINER_VERBS,
        valued_flags: "-c --connection --url --identity --log-level --root --runroot --runtime \
                       --storage-driver --storage-opt --cgroup-manager --events-backend --tmpdir",
    },
    Program { names: &["systemd-run"], kind: ClientKind::SystemdRun, verbs: &[], valued_flags: "" },
    Program {
        names: &["systemctl"],
        kind: ClientKind::Systemctl,
        verbs: &["start", "restart", "try-restart", "reload-or-restart"],
        valued_flags: "-H --host -M --machine --job-mode",
    },
    Program {
        names: &["virsh"],
        kind: ClientKind::Virsh,
        verbs: &["start", "create", "restore", "resume", "reboot"],
        valued_flags: "-c --connect -d --debug -l --log",
    },
    Program {
        names: &["ctr", "crictl", "incus", "lxc", "machinectl"],
        kind: ClientKind::Other,
        verbs: &["run", "runp", "start", "restart", "exec", "launch", "shell"],
        valued_flags: "-n --namespace -a --address -r --runtime-endpoint --project",
    },
    Program {
        names: &["docker-compose", "podman-compose", "run0", "virt-install"],
        kind: ClientKind::Other,
        verbs: &[],
        valued_flags: "",
    },
];

/// A call of one of those programs that starts work.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Client {
    pub name: &'static str,
    pub kind: ClientKind,
    /// From the program on.
    pub words: Vec<String>,
    /// The place of the subcommand in `words`, or 0.
    pub verb: usize,
}

fn base_name(word: &str) -> &str {
    Path::new(word).file_name().and_then(|name| name.to_str()).unwrap_or(word)
}

impl Client {
    /// The client that `command` is, or that it starts through a wrapper or `sh -c`.
    pub fn find(command: &[String]) -> Option<Self> {
        let (program, arguments) = command.split_first()?;
        let name = base_name(program);
        if SHELLS.contains(&name) {
            let has_c =
                |it: &&String| it.starts_with('-') && !it.starts_with("--") && it.contains('c');
            let mut after_flag = arguments.iter().skip_while(|it| !has_c(it));
            let script = after_flag.find(|it| !it.starts_with('-'))?;
            let lines = script.split([';', '&', '|', '\n', '(', ')']);
            lines.filter_map(shlex::split).find_map(|words| Self::find(&words))
        } else if KEYWORDS.contains(&name) {
            Self::find(arguments)
        } else if WRAPPERS.contains(&name) || program.contains('=') {
            Self::find(&command[1 + wrapped_command(name, arguments)?..])
        } else {
            Self::of(command)
        }
    }

    /// The client that `command` is itself.
    pub fn of(command: &[String]) -> Option<Self> {
        let called = base_name(command.first()?);
        let (program, name) = PROGRAMS.iter().find_map(|program| {
            Some((program, *program.names.iter().find(|&&name| name == called)?))
        })?;
        let verb = if program.verbs.is_empty() { 0 } else { program.verb_in(command)? };
        let client = Self { name, kind: program.kind, words: command.to_vec(), verb };
        (!client.stays_in_its_cgroup()).then_some(client)
    }

    pub fn verb(&self) -> &str {
        &self.words[self.verb]
    }

    pub fn is_remote(&self) -> bool {
        let mut flags = self.words[..self.verb].iter().filter_map(|word| word.split('=').next());
        self.name == "podman-remote"
            || flags.any(|flag| ["-r", "--remote", "--url", "-c", "--connection"].contains(&flag))
    }

    /// The flags of a `podman run` on this machine.
    pub fn podman_run(&self) -> Option<podman::PodmanRun> {
        let is_local_run =
            (self.kind, self.verb()) == (ClientKind::Podman, "run") && !self.is_remote();
        is_local_run.then(|| podman::PodmanRun::parse(&self.words[self.verb + 1..]))
    }

    /// A workload ends with its command, and would take a detached container with it.
    fn stays_in_its_cgroup(&self) -> bool {
        self.podman_run().is_some_and(|run| run.disables_cgroups && !run.detaches)
    }
}

impl Program {
    /// Where its subcommand is, if that is one that starts work.
    fn verb_in(&self, command: &[String]) -> Option<usize> {
        let mut words = command.iter().map(String::as_str).enumerate().skip(1);
        loop {
            let (at, word) = words.next()?;
            if self.valued_flags.split_whitespace().any(|flag| flag == word) {
                words.next();
            } else if !word.starts_with('-') && !NOUNS.contains(&word) {
                return self.verbs.contains(&word).then_some(at);
            }
        }
    }
}

/// Where a wrapper's command starts: after its flags, numbers, CPU lists, assignments and user.
fn wrapped_command(wrapper: &str, arguments: &[String]) -> Option<usize> {
    let takes_a_name = |flag: &str| match wrapper {
        "sudo" | "doas" => ["-u", "--user", "-g", "--group"].contains(&flag),
        "env" => ["-u", "--unset", "-C", "--chdir"].contains(&flag),
        "timeout" => ["-s", "--signal"].contains(&flag),
        _ => false,
    };
    // `command -v` only looks the name up.
    if wrapper == "command" && arguments.first().is_some_and(|flag| flag.starts_with('-')) {
        return None;
    }
    (0..arguments.len()).find(|&at| {
        let word = &arguments[at];
        !(word.starts_with(|c: char| c == '-' || c.is_ascii_digit())
            || word.contains('=')
            || at.checked_sub(1).is_some_and(|before| takes_a_name(&arguments[before])))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_is_found_behind_flags_wrappers_and_shells_and_only_if_it_starts_work() {
        let cases = [
            ("docker run --rm busybox true", Some("docker")),
            ("/usr/bin/docker -H unix:///a --debug container exec db sh", Some("docker")),
            ("sudo -u docker env A=1 timeout 5m nerdctl -n run compose up", Some("nerdctl")),
            ("bash -ec 'cd /srv && A=1 exec podman start db >log'", Some("podman")),
            ("podman --remote run --cgroups=disabled busybox", Some("podman")),
            ("systemd-run --wait sleep 1", Some("systemd-run")),
            ("virsh -c qemu:///system start vm", Some("virsh")),
            ("systemctl --no-block restart redis", Some("systemctl")),
            ("sh -c 'for i in 1 2; do docker run a; done'", Some("docker")),
            ("bash --norc -ce 'if ! systemd-run a; then echo; fi'", Some("systemd-run")),
            ("podman run --cgroups=disabled --name db -d busybox", Some("podman")),
            ("podman run busybox echo --cgroups=disabled x", Some("podman")),
            ("podman run --cgroups disabled busybox ls -d", None),
            ("docker logs run", None),
            ("docker", None),
            ("systemctl status start", None),
            ("echo docker run", None),
            ("nice grep docker run", None),
            ("sh -c 'command -v systemd-run; echo \"docker run\"'", None),
            ("sh docker run", None),
        ];
        for (line, expected) in cases {
            let found = Client::find(&shlex::split(line).unwrap());
            assert_eq!(found.map(|client| client.name), expected, "{line}");
        }
    }
}
