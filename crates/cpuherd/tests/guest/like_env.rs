//! `cpuherd run` as a wrapper: what the caller gives reaches the command, and the other way round.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use crate::harness::{Driver, Hierarchy, Setup, Test, guest_test};
use crate::lab::{Lab, assert_has, cpus};
use crate::shell::{read, sh, try_sh, wait_until, write};

pub fn tests() -> Vec<Test> {
    let once = |test: Test| test.on(&[Hierarchy::V2]).with(&[Driver::Cgroupfs]);
    vec![
        once(guest_test!(streams_and_exit_statuses_pass_through)),
        once(guest_test!(signals_reach_the_command)),
        once(guest_test!(the_terminal_interrupts_and_suspends_it_once)),
        once(guest_test!(it_runs_as_the_caller_of_sudo_or_as_the_named_user)),
        once(guest_test!(a_detached_command_keeps_its_output)),
        guest_test!(what_a_command_leaves_behind_is_ended),
        guest_test!(a_pod_starts_and_ends_in_kubernetes_order).with(&[Driver::Systemd]),
    ]
}

fn streams_and_exit_statuses_pass_through(setup: Setup) {
    let lab = Lab::new(setup);
    let done = try_sh(
        "echo in | cpuherd run --cpus 1 --memory 64Mi -- sh -c 'cat; echo err >&2; echo three >&3; exit 7' 3>&1",
    );
    assert_eq!((done.status, done.stdout.as_str()), (Some(7), "in\nthree"));
    let said: Vec<_> = done.stderr.lines().collect();
    assert_eq!(said[1..], ["err"]);
    assert_has(
        said[0],
        &["sh gets CPU ", " and 64Mi on node 0; no other process runs there, but interrupts can"],
    );
    assert_eq!(lab.cpuherd("run -- /no/such/program").status, Some(127));
    assert_eq!(lab.cpuherd("run -- /etc/passwd").status, Some(126));
    assert_eq!(lab.cpuherd("run --detach -- /no/such/program").status, Some(127));
    let masks = "grep -E '^(Sig(Blk|Ign)|Umask)' /proc/self/status; ls /proc/self/fd";
    assert_eq!(
        sh(&format!("trap '' HUP; cpuherd run -- sh -c \"{masks}\"")),
        sh(&format!("trap '' HUP; env sh -c \"{masks}\""))
    );
    lab.assert_nothing_is_left();
}

fn signals_reach_the_command(setup: Setup) {
    let lab = Lab::new(setup);
    let script = "trap 'echo got USR1' USR1; echo ready; while :; do read -r _; done";
    let arguments = ["run", "--quiet", "--cpus", "1", "--", "bash", "-c", script];
    let mut run = Command::new("cpuherd")
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let (mut input, mut lines) =
        (run.stdin.take().unwrap(), BufReader::new(run.stdout.take().unwrap()).lines());
    assert_eq!(lines.next().unwrap().unwrap(), "ready");
    sh(&format!("kill -USR1 {}", run.id()));
    writeln!(input).unwrap();
    assert_eq!(lines.next().unwrap().unwrap(), "got USR1");
    sh(&format!("kill -TERM {}", run.id()));
    assert_eq!(run.wait().unwrap().signal(), Some(15));
    lab.assert_nothing_is_left();
}

fn the_terminal_interrupts_and_suspends_it_once(setup: Setup) {
    let lab = Lab::new(setup);
    write(
        "/tmp/job.sh",
        "trap 'echo interrupted >>/tmp/job' INT; [ -t 0 ] && echo terminal >/tmp/job
        until read -r line; do :; done; echo $line >>/tmp/job; exit 3",
    );
    sh(": >/tmp/job");
    let arguments = ["-qfc", "bash --norc -i", "/dev/null"];
    let mut terminal = Command::new("script")
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut keys = terminal.stdin.take().unwrap();
    let mut press = |text: &str| keys.write_all(text.as_bytes()).unwrap();
    let state = || try_sh("ps -o stat= -C cpuherd").stdout;

    press("cpuherd run --cpus 1 -- sh /tmp/job.sh\n");
    wait_until("it has the terminal", || read("/tmp/job") == "terminal");
    press("\x03");
    wait_until("it is interrupted", || read("/tmp/job").contains("interrupted"));
    press("\x1a");
    wait_until("run is suspended", || state().starts_with('T'));
    press("fg; echo status $? >>/tmp/job; exit\n");
    wait_until("run is resumed", || state().starts_with('S'));
    press("typed\n");
    terminal.stdout.take().unwrap().read_to_end(&mut Vec::new()).unwrap();
    terminal.wait().unwrap();
    assert_eq!(read("/tmp/job"), "terminal\ninterrupted\ntyped\nstatus 3");
    lab.assert_nothing_is_left();
}

fn it_runs_as_the_caller_of_sudo_or_as_the_named_user(setup: Setup) {
    let lab = Lab::new(setup);
    let who = "-- sh -c 'echo $(id -u) $(id -G) $USER'";
    assert_eq!(sh(&format!("SUDO_UID=1 SUDO_GID=1 cpuherd run {who}")), "1 1 daemon");
    assert_eq!(sh(&format!("SUDO_UID=1 SUDO_GID=1 cpuherd run --user root {who}")), "0 0 root");
    assert_eq!(sh(&format!("cpuherd run --user nobody:bin {who}")), "65534 2 nobody");
    let unknown = lab.cpuherd("run --user no-such-user -- true");
    assert_eq!(unknown.status, Some(125));
    assert_has(&unknown.stderr, &["there is no user \"no-such-user\""]);
}

fn a_detached_command_keeps_its_output(setup: Setup) {
    let lab = Lab::new(setup);
    let answer = sh(
        "cpuherd run -o json --name talker --cpuset 3 --detach -- sh -c 'echo out; echo err >&2; exec sleep 9999'",
    );
    let answer: serde_json::Value = serde_json::from_str(&answer).unwrap();
    assert_eq!(answer["containers"]["main"]["cpus"], "3");
    wait_until("it has spoken", || read("/var/log/cpuherd/talker.log") == "out\nerr");

    // systemd ends all that is left in a unit, which here is the `run` in the background.
    sh("systemd-run -q --wait cpuherd run --name orphan --cpuset 4 --detach -- sleep 9999");
    assert_eq!(lab.container("orphan")["cpus"], "4");
}

fn what_a_command_leaves_behind_is_ended(setup: Setup) {
    let lab = Lab::new(setup);
    let done = lab.cpuherd("run --cpus 1 -- sh -c 'trap \"\" TERM; setsid sleep 7777 & exit 4'");
    assert_eq!(done.status, Some(4));
    assert_has(&done.stderr, &["ending the processes that sh left behind"]);
    assert_eq!(try_sh("pgrep -fx 'sleep 7777'").status, Some(1));
    lab.assert_nothing_is_left();
}

fn a_pod_starts_and_ends_in_kubernetes_order(setup: Setup) {
    let lab = Lab::new(setup);
    let shared = lab.start("shared", "");
    let container = |name: &str, cpus: &str, extra: &str, script: &str| {
        format!(
            "  - {{name: {name}, image: none, resources: {{limits: {{cpu: {cpus}, memory: 64Mi}}}}, {extra} command: [sh, -c, '{script}']}}\n"
        )
    };
    let pool = format!("grep Cpus_allowed_list /proc/{shared}/status");
    let sidecar =
        "trap \"echo sidecar ends; exit\" TERM; touch /tmp/sidecar; while :; do sleep 0.2; done";
    let pod = |init_status: u8| {
        let init =
            format!("until [ -e /tmp/sidecar ]; do sleep 0.1; done; {pool}; exit {init_status}");
        let manifest = [
            "apiVersion: v1\nkind: Pod\nmetadata: {name: ordered}\nspec:\n  initContainers:\n"
                .to_owned(),
            container("helper", "500m", "restartPolicy: Always,", sidecar),
            container("prepare", "4", "", &init),
            "  containers:\n".to_owned(),
            container(
                "app",
                "1",
                "env: [{name: WORD, value: done}],",
                &format!("{pool}; echo $WORD; exit 5"),
            ),
        ];
        write("/tmp/pod.yaml", &manifest.concat());
        try_sh("rm -f /tmp/sidecar; cpuherd run -f /tmp/pod.yaml")
    };
    let pool_size = |line: &str| cpus(line.trim_start_matches("Cpus_allowed_list:")).len();

    let done = pod(0);
    let lines: Vec<_> = done.stdout.lines().collect();
    assert_eq!((done.status, lines.len()), (Some(5), 4), "{done:?}");
    // The app's own CPU is held from the start, and need not be one of the init container's.
    assert!((3..=4).contains(&pool_size(lines[0])), "{}", lines[0]);
    assert_eq!((pool_size(lines[1]), &lines[2..]), (7, &["done", "sidecar ends"][..]));
    assert_has(&done.stderr, &["image"]);

    let failed = pod(9);
    assert_eq!((failed.status, failed.stdout.lines().last()), (Some(9), Some("sidecar ends")));
    assert!(!failed.stdout.contains("done"));
}
