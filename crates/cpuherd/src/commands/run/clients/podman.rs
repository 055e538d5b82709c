//! The flags of `podman run` that decide whether its container can stay in cpuherd's cgroup.

/// Every other flag takes a value.
const SWITCHES: &str = "--detach --disable-content-trust --env-host --http-proxy --init \
    --interactive --no-healthcheck --no-hostname --no-hosts --oom-kill-disable --passwd \
    --privileged --publish-all --quiet --read-only --read-only-tmpfs --replace --rm --rmi --rootfs \
    --sig-proxy --tls-verify --tty --unsetenv-all";
const SHORT_SWITCHES: [char; 5] = ['d', 'i', 'P', 'q', 't'];

#[derive(Debug, Default, PartialEq, Eq)]
pub struct PodmanRun {
    pub detaches: bool,
    /// With `--cgroups=disabled`, podman leaves the container where podman itself is.
    pub disables_cgroups: bool,
    /// It has a flag beside which podman refuses `--cgroups=disabled`.
    pub needs_a_cgroup: bool,
    /// The arguments, less `--detach` and `--cgroups=disabled`.
    pub rest: Vec<String>,
}

impl PodmanRun {
    /// `arguments` are those after `run`. The flags end at the image's name.
    pub fn parse(arguments: &[String]) -> Self {
        let mut run = Self::default();
        let mut words = arguments.iter().peekable();
        while let Some(word) = words.next_if(|word| word.starts_with('-') && *word != "--") {
            if !word.starts_with("--") {
                let valued = word[1..].trim_start_matches(SHORT_SWITCHES);
                let switches = &word[..word.len() - valued.len()];
                run.detaches |= switches.contains('d');
                let kept = switches.replace('d', "") + valued;
                run.rest.extend((kept != "-").then_some(kept));
                run.rest.extend(words.next_if(|_| valued.len() == 1).cloned());
                continue;
            }
            let is_whole = word.contains('=') || SWITCHES.split_whitespace().any(|it| it == word);
            let next = words.next_if(|_| !is_whole);
            match word.split_once('=').unwrap_or((word, next.map_or("true", String::as_str))) {
                ("--detach", "true") => run.detaches = true,
                ("--cgroups", "disabled") => run.disables_cgroups = true,
                (flag, _) => {
                    run.needs_a_cgroup |=
                        ["--pid", "--pod", "--cgroups", "--cgroup-parent"].contains(&flag);
                    run.rest.extend([word].into_iter().chain(next).cloned());
                }
            }
        }
        run.rest.extend(words.cloned());
        run
    }
}
