//! What can happen to a node.

use std::time::Duration;

use cpuherd_engine::cgroup::{Knob, Value};
use cpuherd_fixtures::{any_of, one_in};
use cpuherd_model::Micros;
use cpuherd_node::{Request, Resize};

use crate::clients::{OWN_CPUSET, Process};
use crate::coverage::Check;
use crate::hierarchy::{is_within, parent};
use crate::world::World;
use crate::{capacity, setup};

const STATE_FILE: &str = "state.json";

impl World {
    pub fn something_happens(&mut self) {
        self.now += Duration::from_millis(any_of(&mut self.rng, &[1, 300, 5000, 200_000]));
        let client = self.rng.choice(0..self.clients.len());
        let process = client.and_then(|at| self.rng.choice(&self.clients[at].running).cloned());
        match (self.rng.u32(..100), client, process) {
            (0..10, Some(at), _) => self.advance(at),
            (10..18, Some(at), _) => self.end_workload(at),
            (18..20, Some(at), _) => self.kill_client(at),
            (20..27, Some(at), Some(process)) => self.resize(at, process),
            (27..30, _, Some(process)) => self.use_memory(&process),
            (30..34, _, Some(process)) => {
                self.tell(format_args!("process {} makes a cpuset", process.pid));
                self.make_child_cpuset(&process);
                self.is_settled = false;
            }
            (34..42, ..) => self.hotplug(),
            (42..49, ..) => self.configure(),
            (49, ..) => {
                self.pins.clear();
                self.ask(Request::Reset);
            }
            (50..54, ..) => self.drift(),
            (54..57, ..) => self.lose_state(),
            (57..59, ..) => {
                self.model_mut().faults.disk_is_full = true;
                self.tell(format_args!("the disk fills"));
            }
            (59..62, ..) => {
                let broken = self.any_file();
                self.tell(format_args!("{broken:?} breaks"));
                self.model_mut().faults.broken = broken;
            }
            (62, ..) => self.reload_systemd(),
            (63, ..) if self.daemon.is_none() => self.start_daemon(),
            (63, ..) => {
                self.tell(format_args!("the daemon stops"));
                self.daemon = None;
            }
            (64, _, Some(process)) if self.daemon.is_some() => self.quarrel(&process),
            (65..70, ..) => drop(self.ask(Request::Reconcile)),
            (70..78, ..) => {
                self.calm_down();
                self.start_small_command();
            }
            (78..82, ..) => self.pin_or_unpin(),
            (82, ..) => self.owner_sets_a_mask(),
            (83..87, _, Some(process))
                if self.model().kernel.partition(&process.leaf).is_valid() =>
            {
                self.break_partition(&process.leaf);
            }
            _ => self.start_workload(),
        }
    }

    fn resize(&mut self, at: usize, process: Process) {
        self.pins.remove(&process.pid);
        let workload = self.clients[at].workload.name().to_owned();
        let size = setup::size(&mut self.rng);
        self.clients[at].most_cpus += capacity::cpus_of(&size.command("any"));
        self.ask(Request::Resize(Resize {
            workload,
            container: Some(process.container),
            size,
            force: false,
        }));
    }

    fn hotplug(&mut self) {
        let cpu = self.any_cpu();
        self.model_mut().kernel.toggle(cpu);
        let usable = self.model().kernel.machine.usable_cpus();
        self.tell(format_args!("hotplug leaves CPUs {usable}"));
        self.excuse_pins_after_hotplug();
        self.is_settled = false;
        if self.daemon.is_some() && !one_in(&mut self.rng, 3) {
            self.ask(Request::Reconcile);
        }
    }

    fn configure(&mut self) {
        let machine = self.model().kernel.machine.clone();
        let configuration = setup::configuration(&mut self.rng, &machine);
        self.excuse_pins_that_defy(&configuration.settings);
        self.ask(Request::Configure(Box::new(configuration)));
    }

    /// A file of one of cpuherd's own cgroups.
    fn any_file(&mut self) -> Option<(String, Knob)> {
        let (model, top) = (self.host.model.borrow(), self.host.platform.layout.top());
        let cgroups = model.kernel.tracking().cgroups.keys();
        let ours =
            cgroups.filter(|path| is_within(path, top.as_str()) && !path.ends_with(OWN_CPUSET));
        let path = self.rng.choice(ours.collect::<Vec<_>>())?.clone();
        let knobs = [Knob::Cpus, Knob::Cpus, Knob::Mems, Knob::Weight, Knob::Quota, Knob::Memory];
        Some((path, any_of(&mut self.rng, &knobs)))
    }

    /// Someone writes to a file of cpuherd's, if the kernel lets them.
    fn drift(&mut self) {
        let Some((path, knob)) = self.any_file() else { return };
        let usable = self.model().kernel.machine.usable_cpus();
        let value = match knob {
            Knob::Cpus => Value::Cpus(usable.iter().filter(|_| self.rng.bool()).collect()),
            Knob::Weight => Value::Number(7),
            Knob::Quota if path.contains("app-") => {
                Value::Bandwidth { quota: Micros(2000), period: Micros(100_000) }
            }
            _ => knob.initial(self.host.platform.version),
        };
        let result = self.model_mut().kernel.write(&path, knob, &value);
        self.tell(format_args!("someone sets {knob:?} of {path} to {value}: {result:?}"));
        self.note_drift();
    }

    fn note_drift(&mut self) {
        self.has_drifted = true;
        if self.is_unrecorded {
            self.pins.clear();
        }
        self.is_settled = false;
    }

    /// Someone ends a partition, or makes it invalid from above or from beside it.
    fn break_partition(&mut self, leaf: &str) {
        let pod = parent(leaf).unwrap();
        let (top, pause) = (self.host.platform.layout.top(), format!("{pod}/pause"));
        let [member, none] =
            [Knob::Partition, Knob::Exclusive].map(|it| it.initial(self.host.platform.version));
        let every_cpu = Value::Cpus(self.model().every_cpu());
        let (path, knob, value) = any_of(
            &mut self.rng,
            &[
                (leaf, Knob::Partition, &member),
                (leaf, Knob::Exclusive, &none),
                (pod, Knob::Exclusive, &none),
                (top.as_str(), Knob::Exclusive, &none),
                (&pause, Knob::Cpus, &every_cpu),
            ],
        );
        let result = self.model_mut().kernel.write(path, knob, value);
        self.tell(format_args!("someone sets {knob:?} of {path} to {value}: {result:?}"));
        Check::PartitionMended.ran();
        self.note_drift();
    }

    fn reload_systemd(&mut self) {
        if self.host.platform.has_systemd {
            self.tell(format_args!("systemd reloads"));
            let model = &mut *self.model_mut();
            model.systemd.reload(&mut model.kernel);
        }
        self.is_settled = false;
    }

    fn lose_state(&mut self) {
        // Only what the kernel has been told can be read back from it.
        if !self.is_settled {
            self.pins.clear();
        }
        let old = self.model().disk.get(STATE_FILE).cloned().unwrap_or_default();
        let old = String::from_utf8(old).unwrap();
        let new = match self.rng.u32(..4) {
            0 => Some(old[..old.len() / 2].to_owned()),
            1 if old.contains("this-boot") => Some(old.replace("this-boot", "another")),
            2 => Some(format!(r#"{{"format":2,"revision":{}}}"#, self.rng.u32(..))),
            _ => None,
        };
        self.tell(format_args!(
            "the state file becomes {:.40}",
            new.as_deref().unwrap_or("absent")
        ));
        self.forgotten.add(&self.host.model.borrow());
        self.model_mut().disk.remove(STATE_FILE);
        self.model_mut().disk.extend(new.map(|new| (STATE_FILE.to_owned(), new.into_bytes())));
        self.is_unrecorded = true;
        self.is_settled = false;
    }
}
