//! Promise 7, from start to end: a daemon meets lasting trouble, says so once, backs off, and says
//! when it is over.

use std::time::Duration;

use cpuherd_engine::cgroup::{Knob, Value};
use cpuherd_node::Event;

use crate::clients::Process;
use crate::coverage::Check;
use crate::host::Faults;
use crate::world::World;

const ROUNDS: usize = 30;
const ROUND: Duration = Duration::from_secs(2);
/// Five repairs make a fight, and a delay that doubles from a second fits six more in a minute.
const MOST_WRITES: usize = 11;

impl World {
    /// A rival keeps writing a container's weight, which cpuherd may not even be able to restore.
    pub fn quarrel(&mut self, process: &Process) {
        self.calm_down();
        self.start_daemon();
        self.reconcile();
        let Some(rightful) = self.model().kernel.read(&process.leaf, Knob::Weight) else { return };
        let is_broken = self.rng.bool();
        self.tell(format_args!("a rival wants {}; writes fail: {is_broken}", process.leaf));
        self.model_mut().faults.broken = is_broken.then(|| (process.leaf.clone(), Knob::Weight));
        let theirs = Value::Number(rightful.number().unwrap() + 1);

        let (mut events, mut writes) = (Vec::new(), 0);
        for _ in 0..ROUNDS {
            self.model_mut().kernel.write(&process.leaf, Knob::Weight, &theirs).unwrap();
            self.now += ROUND;
            events.extend(self.reconcile().events);
            writes += self.model().trace.writes;
        }
        let is_complaint = |event: &&Event| match event {
            Event::Failed(_) => is_broken,
            Event::Contested { .. } => !is_broken,
            _ => false,
        };
        assert_eq!(events.iter().filter(is_complaint).count(), 1, "promise 7: {events:?}");
        assert!(events.len() <= 5, "promise 7: too much was said: {events:?}");
        assert!((3..=MOST_WRITES).contains(&writes), "promise 7: {writes} tries are no backoff");

        Check::Backoff.ran();

        self.model_mut().faults = Faults::default();
        let events = self.run_out_timers();
        assert!(matches!(events[..], [Event::Recovered { .. }]), "promise 7: ends in {events:?}");
        assert_eq!(self.model().kernel.read(&process.leaf, Knob::Weight), Some(rightful));
    }
}
