//! Where a job's containers run: in the cgroups that it was granted, or on affinity alone.

use std::cell::{Ref, RefCell};
use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Context;
use cpuherd_audit::{Manager, Members, Subject};
use cpuherd_engine::cgroup::{CgroupPath, Knob, Value, huge_page_sizes};
use cpuherd_engine::{Grant, StartedFrom, Workload};
use cpuherd_host::{Hotplug, Linux, StateDir};
use cpuherd_model::{Bytes, Container, CpuSet, Machine, Pid, Resource, Settings};
use cpuherd_node::{Event, Host, Isolated, LogLevel, Outcome, Request, View};

use super::confinement::Confinement;
use super::memory_guard::MemoryGuard;
use super::orphan;
use super::pause::Pause;
use super::watch::WorkloadWatch;
use crate::live::Live;
use crate::output;
use crate::report::{Setting, WorkloadReport};
use crate::terminate::KillSet;

/// Time for processes that are already on their way out, such as the rest of a pipeline.
const PARTING: Duration = Duration::from_millis(200);
/// Between SIGTERM and SIGKILL, for what a command leaves behind.
pub const LEFTOVER_GRACE: Duration = Duration::from_secs(2);

pub struct WorkloadSandbox {
    pub workload: Workload,
    pub settings: Settings,
    pub shared_cpus: CpuSet,
    pub machine: Machine,
    pub isolated: Isolated,
    /// `None` under `--best-effort`.
    pub cgroups: Option<SandboxCgroups>,
}

pub struct SandboxCgroups {
    live: RefCell<Live>,
    linux: Linux,
    pause: Pause,
    watch: RefCell<WorkloadWatch>,
}

impl WorkloadSandbox {
    pub fn admitted(
        mut live: Live,
        linux: Option<Linux>,
        outcome: Outcome,
        pause: Pause,
    ) -> anyhow::Result<Self> {
        // A daemon that was starting may have chosen another driver since the node was found.
        let has_it = |linux: &Linux| {
            let workload = outcome.workload.as_ref();
            workload.is_some_and(|it| linux.identity(&linux.platform().layout.pod(it)).is_some())
        };
        let found = linux
            .filter(has_it)
            .map_or_else(|| live.open(), Ok)
            .and_then(|linux| Ok((linux.machine()?, linux)))
            .map_err(anyhow::Error::from);
        match found.and_then(|found| {
            Ok((found, outcome.workload.context("the workload ended as it was admitted")?))
        }) {
            Ok(((machine, mut linux), workload)) => {
                linux.rest();
                let containers = workload.request.containers.iter();
                let layout = &linux.platform().layout;
                pause.tell(
                    &containers.map(|one| layout.container(&workload, one)).collect::<Vec<_>>(),
                );
                let watch = WorkloadWatch::new(&linux, &workload, outcome.isolated.level).into();
                let cgroups = Some(SandboxCgroups { live: live.into(), linux, pause, watch });
                Ok(Self {
                    workload,
                    settings: outcome.settings,
                    shared_cpus: outcome.shared_cpus,
                    machine,
                    isolated: outcome.isolated,
                    cgroups,
                })
            }
            Err(error) => {
                drop(pause);
                live.reclaim_quietly();
                Err(error)
            }
        }
    }

    fn cgroup(&self, container: &Container) -> Option<(&Linux, CgroupPath)> {
        let linux = &self.cgroups.as_ref()?.linux;
        Some((linux, linux.platform().layout.container(&self.workload, container)))
    }

    /// `None` under `--best-effort`, or if they cannot be read.
    pub fn processes(&self, container: &Container) -> Option<BTreeSet<Pid>> {
        let (linux, cgroup) = self.cgroup(container)?;
        linux.processes(&cgroup).ok()
    }

    pub fn report(&self) -> WorkloadReport {
        let linux = self.cgroups.as_ref().map(|cgroups| &cgroups.linux);
        let setting = Setting {
            settings: &self.settings,
            shared_cpus: &self.shared_cpus,
            linux,
            is_live: true,
        };
        WorkloadReport::new(&self.workload, setting).under(self.isolated.level)
    }

    pub fn state_dir(&self) -> Option<&StateDir> {
        Some(self.cgroups.as_ref()?.linux.state_dir())
    }

    /// Its containers as `audit` takes them, and the CPUs of all owners.
    pub fn audited(&self) -> (Vec<Subject>, CpuSet) {
        let subject = |(container, grant): (&Container, &Grant)| {
            let members = self.cgroup(container).map(|(linux, cgroup)| linux.cgroup_name(&cgroup));
            let members = members.map_or(Members::Confined, Members::Cgroup);
            let cpus = if grant.is_exclusive() { &grant.cpus } else { &self.shared_cpus };
            Subject {
                isolation: self.isolated.level,
                is_shared: !grant.is_exclusive(),
                ..Subject::new(self.title(container), cpus.clone(), members, Manager::Run)
            }
        };
        let staying = self.workload.running().filter(|(container, _)| container.role.stays());
        (staying.map(subject).collect(), &self.machine.usable_cpus() - &self.shared_cpus)
    }

    pub fn peak_memory(&self) -> Option<Bytes> {
        let linux = &self.cgroups.as_ref()?.linux;
        match &self.workload.request.containers[..] {
            [only] => linux.peak_memory(&self.cgroup(only)?.1),
            _ => linux.peak_memory(&linux.platform().layout.pod(&self.workload)),
        }
    }

    pub fn hint_for_huge_pages(&self) -> Option<String> {
        let linux = &self.cgroups.as_ref()?.linux;
        let pod = linux.platform().layout.pod(&self.workload);
        let size =
            huge_page_sizes(&self.machine).find(|&it| linux.was_refused_huge_pages(&pod, it))?;
        let allowed =
            self.workload.request.requests().amount(&Resource::HugePages(size)).to_bytes();
        let how = match self.workload.owner.origin {
            StartedFrom::Command => format!("--hugepages {size}=AMOUNT"),
            StartedFrom::Manifest => format!("a limit for hugepages-{size}"),
        };
        let (name, allowed) = (
            self.workload.name(),
            if allowed.0 == 0 { "none".to_owned() } else { allowed.to_string() },
        );
        Some(format!(
            "{name} was refused huge pages of {size}, of which it may use {allowed}\nAsk for more with {how}."
        ))
    }

    /// Takes this process out of its caller's unit, and returns whether it could.
    pub fn leave_callers_unit(&self) -> bool {
        let linux = self.cgroups.as_ref().map(|cgroups| &cgroups.linux);
        linux.is_some_and(|linux| linux.platform().has_systemd && orphan::start_own_scope(linux))
    }

    pub fn has_moved(&self) -> bool {
        self.cgroups.as_ref().is_some_and(|cgroups| cgroups.watch.borrow().has_moved)
    }

    pub fn memory_guard(&self) -> MemoryGuard {
        MemoryGuard::new(self.cgroups.as_ref().map(|cgroups| (&self.workload, &cgroups.linux)))
    }

    pub fn guard_memory(&self, guard: &mut MemoryGuard) {
        let Some(SandboxCgroups { live, linux, .. }) = &self.cgroups else { return };
        if guard.look_if_due(linux) {
            let is_told = |event: &Event| {
                event.severity() >= LogLevel::Notice
                    && event.workload().is_none_or(|name| name == self.workload.name())
            };
            let trouble = live.borrow_mut().trouble_with(&Request::Reconcile, is_told);
            trouble.into_iter().for_each(output::notice);
        }
    }

    /// What messages call a container.
    pub fn title(&self, container: &Container) -> String {
        match self.workload.request.containers.len() {
            1 => self.workload.name().to_owned(),
            _ => format!("{}/{}", self.workload.name(), container.name),
        }
    }

    pub fn was_told_to_stop(&self) -> bool {
        self.cgroups.as_ref().is_some_and(|cgroups| !cgroups.pause.is_alive())
    }

    pub fn confinement(&self, container: &Container) -> anyhow::Result<Confinement> {
        let (of, machine) = ((&self.workload, container), &self.machine);
        Ok(match &self.cgroups {
            Some(cgroups) => Confinement::in_cgroup(&cgroups.linux, of, &self.settings, machine)?,
            None => Confinement::by_affinity(of, &self.shared_cpus, machine),
        })
    }

    /// Names an OOM kill, and ends what the container's first process left behind.
    pub fn container_ended(&self, container: &Container, was_killed: bool) {
        let Some((linux, cgroup)) = self.cgroup(container) else { return };
        let title = self.title(container);
        if linux.oom_kills(&cgroup) > 0 {
            let what = if was_killed { "was killed" } else { "lost a process" };
            let limit =
                linux.read(&cgroup, Knob::Memory).ok().flatten().as_ref().and_then(Value::number);
            let own = limit.map(Bytes);
            output::notice(match self.workload.owner.caller.cap_memory(own) {
                Some(limit) if Some(limit) != own => {
                    format!(
                        "{title} {what}: out of memory (OOM), with its caller's limit of {limit}"
                    )
                }
                Some(limit) => {
                    format!("{title} {what}: out of memory (OOM), with a limit of {limit}")
                }
                None => format!("{title} {what}: the node ran out of memory (OOM)"),
            });
        }
        let leftovers = KillSet::new(linux, [cgroup]);
        if leftovers.wait_until_empty(PARTING) == Ok(false) {
            output::notice(format_args!(
                "ending the processes that {title} left behind\n\
                 A workload lasts as long as its command: run a service in the foreground, with --detach."
            ));
            leftovers.terminate(LEFTOVER_GRACE).unwrap_or_else(output::notice);
        }
    }

    /// Gives back what only an init container needed.
    pub fn init_finished(&self, container: &Container) {
        let Some(cgroups) = &self.cgroups else { return };
        let (workload, container) = (self.workload.name().to_owned(), container.name.clone());
        if let Err(failure) =
            cgroups.live.borrow_mut().ask(&Request::Finish { workload, container })
        {
            output::notice(failure);
        }
    }

    pub fn hotplug(&self) -> Option<Ref<'_, Hotplug>> {
        Ref::filter_map(self.cgroups.as_ref()?.watch.borrow(), WorkloadWatch::hotplug).ok()
    }

    /// Does what a daemon would, after hotplug or a signal of the [`WorkloadWatch`].
    pub fn reconcile(&self, after_hotplug: bool) {
        let Some(SandboxCgroups { live, linux, watch, .. }) = &self.cgroups else { return };
        let (mut live, mut watch) = (live.borrow_mut(), watch.borrow_mut());
        let partitions_stand = watch.partitions_stand(linux);
        let was_resized = watch.take_resize(linux);
        if partitions_stand && !after_hotplug && !was_resized {
            return;
        }
        watch.expect_masks(linux);
        let has_lost_one = watch.has_partitions() && !partitions_stand;
        let least = if has_lost_one { LogLevel::Notice } else { LogLevel::Warning };
        // Each `run` tells of its own workload's moves, whichever of them made those.
        let is_told = |event: &Event| {
            event.severity() >= least && !matches!(event, Event::Moved(_) | Event::Degraded(_))
        };
        let trouble = live.trouble_with(&Request::Reconcile, is_told);
        trouble.into_iter().for_each(output::notice);
        if let Ok((_, View { ledger, .. })) = live.view()
            && let Some(workload) = ledger.workload(self.workload.name())
        {
            let moves = watch.follow(linux, workload, ledger.isolation_of(&workload.request));
            moves.iter().for_each(output::notice);
        }
    }

    /// Gives everything back.
    pub fn leave(self) {
        let Some(SandboxCgroups { live, linux, pause, watch }) = self.cgroups else { return };
        let pod = KillSet::new(&linux, [linux.platform().layout.pod(&self.workload)]);
        // The pause process has to go first, so another finishes the release if this one is killed.
        let finish = |_: &[CgroupPath]| {
            let _ = pod.wait_until_empty(LEFTOVER_GRACE);
            live.borrow_mut().reclaim_quietly();
            linux.state_dir().tidy();
        };
        let successor = watch.borrow().is_isolated().then(|| Pause::start(finish));
        // Reached later, it would reconcile once for the end of the pause process, and once more.
        let daemon = live.borrow().reach_daemon();
        drop(pause);
        // The kernel may count a process a moment longer than its parent does.
        let _ = pod.wait_until_empty(PARTING);
        let (mut live, state) = (live.into_inner(), linux.state_dir().clone());
        if let Err(failure) = live.ask_in_passing(&Request::Reconcile, &mut Some(linux), daemon) {
            output::notice(format_args!(
                "{failure}\nThe next command gives back what {} held.",
                self.workload.name()
            ));
        }
        state.tidy();
        drop(successor);
    }
}
