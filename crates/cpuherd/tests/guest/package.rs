//! The .deb and the tarball, installed as a user would.

use crate::harness::{Driver, Hierarchy, Setup, Test, guest_test};
use crate::lab::{Lab, allowed, assert_has};
use crate::lived_in::services::install_package;
use crate::shell::{sh, try_sh, wait_until};

pub fn tests() -> Vec<Test> {
    let test = guest_test!(workloads_outlast_an_upgrade_and_a_removal);
    vec![test.on(&[Hierarchy::V2]).with(&[Driver::Systemd]).long()]
}

fn workloads_outlast_an_upgrade_and_a_removal(setup: Setup) {
    let lab = Lab::new(setup);
    install_package(&lab);
    sh("systemctl enable --now cpuherd");
    let files = sh("dpkg -L cpuherd");
    assert_has(
        &files,
        &["man1/cpuherd-run.1.gz", "completions/cpuherd", "_cpuherd", "cpuherd.fish"],
    );
    let (pinned, shared) = (lab.start("pinned", "--cpus 2"), lab.start("shared", ""));
    let places = || (allowed(pinned), allowed(shared));
    let before = places();
    assert!(before.0.len() == 2 && before.0.is_disjoint(&before.1), "{before:?}");

    let daemon = || sh("systemctl show -P MainPID cpuherd");
    let first = daemon();
    sh("dpkg -i packages/*.deb; systemctl is-active cpuherd");
    assert_ne!(daemon(), first, "the upgrade restarts the daemon");
    assert_eq!(places(), before);

    assert_has(&sh("dpkg --remove cpuherd"), &["keep their CPUs"]);
    assert_ne!(try_sh("systemctl is-active cpuherd || command -v cpuherd").status, Some(0));
    assert_eq!(places(), before);
    sh(&format!("kill {pinned}"));
    wait_until("its own `run` has given its CPUs back", || allowed(shared).len() == 8);

    sh("tar -xf packages/*.tar.gz -C /usr/local --strip-components 1");
    let seen = sh("cpuherd run -q --cpus 1 -- nproc");
    assert_eq!(seen, "1");
    lab.afterwards("rm /usr/local/lib/systemd/system/cpuherd*");
}
