//! Protection from reclaim and throttling, as the kubelet's memory QoS sets them on cgroup v2.
//!
//! Beyond that, a pinned workload's request is in `memory.min` while others can spare it, and
//! otherwise in `memory.low`. That alone would not do: the multi-generational LRU only puts such a
//! cgroup off for one round.

use cpuherd_model::{Bytes, Container, MemoryReservation, QosClass, Quantity, Resource};

use super::TreeBuilder;
use crate::cgroup::{Knob, Value, Values};
use crate::{QosCgroup, Workload};

impl TreeBuilder<'_> {
    /// The file that protects a workload's requests, if one does.
    fn protected_by(&self, workload: &Workload) -> Option<Knob> {
        match (self.settings.memory_reservation, workload.request.qos_class()) {
            (MemoryReservation::Tiered, QosClass::Guaranteed) => Some(Knob::MemoryMin),
            (MemoryReservation::Tiered, QosClass::Burstable) => Some(Knob::MemoryLow),
            _ if !workload.is_pinned() => None,
            _ if workload.owner.is_protected => Some(Knob::MemoryMin),
            _ => Some(Knob::MemoryLow),
        }
    }

    fn protection(&self, amount: impl Fn(Knob) -> Bytes) -> Values {
        let knobs = [Knob::MemoryMin, Knob::MemoryLow];
        knobs.map(|knob| (knob, self.platform.pages(Some(amount(knob))))).into()
    }

    /// For a pod's or a container's cgroup, which has this memory `request`.
    pub(super) fn own_protection(&self, workload: &Workload, request: Bytes) -> Values {
        let file = self.protected_by(workload);
        self.protection(|knob| if file == Some(knob) { request } else { Bytes(0) })
    }

    /// A cgroup protects no more than its parent does, so a level has the sum of what is below it.
    pub(super) fn level_protection(&self, level: QosCgroup) -> Values {
        let is_top = level == QosCgroup::Top;
        let is_tiered = self.settings.memory_reservation == MemoryReservation::Tiered;
        self.protection(|knob| {
            let counts = |workload: &&Workload| {
                let file = self.protected_by(workload);
                // The kubelet's top counts Burstable pods in `memory.min` as well.
                let is_also_min = is_top && is_tiered && file.is_some() && knob == Knob::MemoryMin;
                (is_top || workload.owner.level == level) && (file == Some(knob) || is_also_min)
            };
            let below = self.ledger.allocations.commands.iter().filter(counts);
            below.map(|workload| workload.request.requests().memory()).sum()
        })
    }

    /// `memory.high` lies between a container's request and its limit, or else allocatable.
    pub(super) fn throttle(&self, workload: &Workload, container: &Container) -> Value {
        let request = container.resources.requests.memory();
        let limit = workload.request.limit_of(container, &Resource::Memory);
        let limit = limit.map_or_else(|| self.node.allocatable.memory(), Quantity::to_bytes);
        let high =
            self.settings.memory_throttling_factor.map(|factor| factor.between(request, limit));
        match self.platform.pages(high) {
            Value::Number(high) if high <= request.0 => Value::Max,
            high => high,
        }
    }
}
