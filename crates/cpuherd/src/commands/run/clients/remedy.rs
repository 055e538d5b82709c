//! The command line that gives a client's work what was asked of `run`.

use cpuherd_model::{Bytes, CpuSet, MilliCpu};

use super::client::{Client, ClientKind};

/// The flags of `systemd-run` whose value may be the next word.
const SYSTEMD_RUN_VALUED: &str = "-u --unit -p --property --description --slice --service-type \
    --uid --gid --nice --working-directory -E --setenv --on-active --on-boot --on-startup \
    --on-unit-active --on-unit-inactive --on-calendar --path-property --socket-property \
    --timer-property -H --host -M --machine -C --capsule --expand-environment --job-mode --json";
/// With these, the unit is on another machine, or in a capsule.
const SYSTEMD_RUN_ELSEWHERE: [&str; 6] = ["-H", "--host", "-M", "--machine", "-C", "--capsule"];

/// What the refused `run` was asked for.
#[derive(Clone, Debug, Default)]
pub struct Asked {
    /// cpuherd's own command line, up to the command.
    pub run: Vec<String>,
    /// The CPUs that it would have got.
    pub cpus: CpuSet,
    pub quota: Option<MilliCpu>,
    pub memory: Option<Bytes>,
}

pub fn remedy(client: &Client, asked: &Asked) -> String {
    let with_run = || format!("sudo {}", line(&asked.run));
    let (head, tail) = client.words.split_at(client.verb + 1);
    let cpus = &asked.cpus;
    let operand = tail.iter().find(|word| !word.starts_with('-')).map_or("NAME", String::as_str);
    if let Some(run) = client.podman_run().filter(|run| !run.needs_a_cgroup) {
        // A workload lasts as long as its command, so it is `run` that has to detach.
        let has_flag = asked.run.iter().any(|flag| flag == "--detach" || flag == "-d");
        return format!(
            "Keep the container in cpuherd's cgroup:\n  {}{} -- {} --cgroups=disabled {}",
            with_run(),
            if run.detaches && !has_flag { " --detach" } else { "" },
            line(head),
            line(&run.rest)
        );
    }
    match (client.kind, client.verb()) {
        (ClientKind::Docker | ClientKind::Podman, "run" | "create") => format!(
            "Give the container its own limits. {NOT_EXCLUSIVE}\n  {} {} {}",
            line(head),
            docker_flags(asked),
            line(tail)
        ),
        (ClientKind::Docker | ClientKind::Podman, "start" | "restart" | "exec") => format!(
            "Give the container its own limits. {NOT_EXCLUSIVE}\n  {} update {} {}",
            client.name,
            docker_flags(asked),
            if client.verb() == "exec" { "CONTAINER".to_owned() } else { line(&[operand]) }
        ),
        (ClientKind::SystemdRun, _) => {
            let (flags, command) = tail.split_at(systemd_run_command(tail));
            let flags: Vec<_> = flags.iter().filter(|&flag| flag != "--").collect();
            if flags.iter().any(|flag| SYSTEMD_RUN_ELSEWHERE.iter().any(|it| flag.starts_with(it)))
            {
                return "Run cpuherd on the machine where the unit is to run.".to_owned();
            }
            // Inside such a unit, cpuherd would not be root.
            let user = unit_user(&flags).map(|user| format!(" --user {}", line(&[user])));
            if user.is_some() || flags.iter().any(|&flag| flag == "--user") {
                let user = user.unwrap_or_default();
                return format!("Run it directly:\n  {}{user} -- {}", with_run(), line(command));
            }
            let outer = line(&head.iter().chain(flags).chain(&asked.run).collect::<Vec<_>>());
            format!("Run cpuherd inside the unit:\n  sudo {outer} -- {}", line(command))
        }
        (ClientKind::Systemctl, _) if !cpus.is_empty() => format!(
            "Pin the service:\n  sudo cpuherd pin --unit {} --cpuset {cpus}",
            line(&[operand])
        ),
        (ClientKind::Systemctl, _) => {
            let quota = asked.quota.map(|quota| format!(" CPUQuota={}%", quota.0.div_ceil(10)));
            let memory = asked.memory.map(|memory| format!(" MemoryMax={}", memory.0));
            let properties: String = quota.into_iter().chain(memory).collect();
            format!(
                "Limit the unit:\n  sudo systemctl set-property {}{properties}",
                line(&[operand])
            )
        }
        (ClientKind::Virsh, verb) if !cpus.is_empty() => {
            let virsh = line(&client.words[..client.verb]);
            let named = ["start", "resume", "reboot"].contains(&verb);
            let domain = line(&[if named { operand } else { "DOMAIN" }]);
            format!(
                "Pin the machine's virtual CPUs, and start it again. {NOT_EXCLUSIVE}\n  \
                 for n in $(seq $({virsh} vcpucount {domain} --maximum --config)); do \
                 {virsh} vcpupin {domain} $((n - 1)) {cpus} --config; done"
            )
        }
        _ if cpus.is_empty() => format!("Set the limits in {}'s own settings.", client.name),
        _ => format!("Give the work {cpus:#} in {}'s own settings. {NOT_EXCLUSIVE}", client.name),
    }
}

const NOT_EXCLUSIVE: &str =
    "The host may use those CPUs too; `cpuherd pin` gives a container or a scope its own.";

/// Docker's swap limit counts memory too, so an equal one means no swap, as under `run`.
fn docker_flags(Asked { cpus, quota, memory, .. }: &Asked) -> String {
    let size = |Bytes(bytes)| match bytes % (1 << 20) {
        0 => format!("{}m", bytes >> 20),
        _ => bytes.to_string(),
    };
    let flags = [
        (!cpus.is_empty()).then(|| format!("--cpuset-cpus={cpus}")),
        quota.map(|MilliCpu(millis)| format!("--cpus={}.{:03}", millis / 1000, millis % 1000)),
        memory.map(size).map(|size| format!("--memory={size} --memory-swap={size}")),
    ];
    flags.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

/// The user that the flags of `systemd-run` name.
fn unit_user<'a>(flags: &[&'a String]) -> Option<&'a str> {
    flags.iter().enumerate().rev().find_map(|(at, flag)| match flag.as_str() {
        "--uid" => flags.get(at + 1).map(|user| user.as_str()),
        flag => ["--uid=", "User=", "-pUser=", "--property=User="]
            .into_iter()
            .find_map(|prefix| flag.strip_prefix(prefix)),
    })
}

/// Where the command starts in the arguments of `systemd-run`.
fn systemd_run_command(arguments: &[String]) -> usize {
    let mut at = 0;
    while let Some(flag) = arguments.get(at).filter(|word| word.starts_with('-')) {
        // Short flags can be joined, as in `-qu NAME`.
        let is_valued = |valued: &str| match valued.strip_prefix('-') {
            Some(letter) if letter.len() == 1 && !flag.starts_with("--") => {
                flag.find(['u', 'p', 'E', 'H', 'M', 'C']) == Some(flag.len() - 1)
            }
            _ => valued == flag,
        };
        at += if SYSTEMD_RUN_VALUED.split_whitespace().any(is_valued) { 2 } else { 1 };
        if flag == "--" {
            break;
        }
    }
    at.min(arguments.len())
}

/// Quoted for a shell. `shlex` would also quote `=` and `,`, which are in most flags.
fn line(words: &[impl AsRef<str>]) -> String {
    let quoted = words.iter().map(AsRef::as_ref).map(|word| {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_=,.:/@+%".contains(c);
        if !word.is_empty() && word.chars().all(is_plain) {
            word.into()
        } else {
            shlex::try_quote(word).unwrap_or(word.into())
        }
    });
    quoted.collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_line_keeps_the_callers_own_words() {
        let asked = Asked {
            run: ["cpuherd", "run", "--cpus", "2"].map(String::from).into(),
            cpus: "6-7".parse().unwrap(),
            quota: None,
            memory: Some(Bytes(64 << 20)),
        };
        let cases = [
            (
                "docker container run --rm a sh -c 'b; c'",
                "docker container run --cpuset-cpus=6-7 --memory=64m --memory-swap=64m --rm a sh -c 'b; c'",
            ),
            (
                "docker start -a db",
                "docker update --cpuset-cpus=6-7 --memory=64m --memory-swap=64m db",
            ),
            ("podman run a", "sudo cpuherd run --cpus 2 -- podman run --cgroups=disabled a"),
            (
                "systemd-run -qu x -pNice=1 --slice y --wait -- z -u",
                "sudo systemd-run -qu x -pNice=1 --slice y --wait cpuherd run --cpus 2 -- z -u",
            ),
            ("systemd-run --user -p Nice=1 z", "sudo cpuherd run --cpus 2 -- z"),
            ("systemd-run --uid nobody z", "sudo cpuherd run --cpus 2 --user nobody -- z"),
            ("systemd-run -p User=www z", "sudo cpuherd run --cpus 2 --user www -- z"),
            ("systemd-run -H there z", "Run cpuherd on the machine where the unit is to run."),
            (
                "podman run --name db -e A=1 -dit --cgroups disabled a ls -d",
                "sudo cpuherd run --cpus 2 --detach -- podman run --cgroups=disabled --name db -e A=1 -it a ls -d",
            ),
            ("systemctl start redis", "sudo cpuherd pin --unit redis --cpuset 6-7"),
        ];
        for (typed, expected) in cases {
            let remedy = remedy(&Client::find(&shlex::split(typed).unwrap()).unwrap(), &asked);
            assert_eq!(remedy.lines().last().unwrap().trim(), expected);
        }
    }
}
