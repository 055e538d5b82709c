//! A request from start to end: change the ledger, record it, converge, and confirm the result.

use cpuherd_engine::cgroup::{CgroupPath, Step};
use cpuherd_engine::kubernetes::News;
use cpuherd_engine::{Native, Placement, Workload};

use crate::apply::describe;
use crate::cycle::{Cycle, Look, Standing};
use crate::{Event, Failure, Fault, Host, Outcome, Request, Stay};

impl<H: Host> Cycle<'_, H> {
    pub fn handle(&mut self, request: Request) -> Result<Outcome, Failure> {
        let mut look = self.look()?;
        let is_sweep = request == Request::Reconcile;
        if matches!(request, Request::Admit(_)) && self.has_remains(&look) {
            // The newcomer may take the name, and so the cgroup, of one that has ended.
            self.converge(look, true)?;
            look = self.look()?;
        }
        let arriving_pod = match &request {
            Request::Pods(news) if let News::Starting(pod) | News::Resizing(pod) = &**news => {
                Some(pod.uid.clone())
            }
            _ => None,
        };
        // A full disk does not undo a container's stop. It is recorded once that can be done.
        let is_fact = is_sweep || matches!(&request, Request::Pods(news) if news.is_fact());
        let (before, told) = (self.ledger.clone(), self.events.len());
        let served = self.serve(request, &mut look).and_then(|outcome| {
            let (tree, steps) = self.decide(&look);
            if !is_fact {
                self.record(!steps.is_empty())?;
            }
            Ok((outcome, (tree, steps)))
        });
        let (outcome, decision) = match served {
            Ok(served) => served,
            Err(failure) => {
                (self.ledger, self.newcomer) = (before, None);
                let unsaid = self.events.split_off(told).into_iter();
                self.events
                    .extend(unsaid.filter(|event| matches!(event, Event::SettingsWithheld { .. })));
                let look = self.look()?;
                self.converge(look, false)?;
                return Err(failure);
            }
        };
        self.announce(&outcome.moves);
        let Standing { taken, left, look } = self.carry_out(look, decision, !is_sweep)?;
        let mut outcome = self.complete(outcome, &taken, &look.placement, left.len());
        self.vouch(&mut outcome, &look, left.iter().map(|(step, _)| step));
        if let Some(workload) = &outcome.workload {
            self.confirm(workload, &left)?;
        }
        arriving_pod.map_or(Ok(()), |uid| self.confirm_pod(&uid, &left))?;
        Ok(outcome)
    }

    /// Whether any workload's cgroup stands empty.
    fn has_remains(&self, look: &Look) -> bool {
        let layout = &self.host.platform().layout;
        let is_pod = |path: &CgroupPath| layout.workload_in(path.name()).is_some();
        look.snapshot
            .below(&layout.top())
            .any(|(path, observed)| is_pod(path) && !observed.is_populated)
    }

    pub fn complete(
        &self,
        outcome: Outcome,
        steps: &[Step],
        placement: &Native,
        differences: usize,
    ) -> Outcome {
        Outcome {
            // Hardware can change while a request is being served.
            workload: outcome
                .workload
                .and_then(|workload| self.ledger.workload(workload.name()).cloned()),
            changes: steps.iter().map(|step| describe(self.host, step)).collect(),
            settings: self.ledger.settings.clone(),
            shared_cpus: placement.shared_cpus(),
            room: if self.stay == Stay::Visit { Vec::new() } else { placement.room() },
            is_settled: differences == 0,
            differences,
            ..outcome
        }
    }

    /// Fails unless the kernel, read back, gives `workload` all that it was granted.
    fn confirm(
        &mut self,
        workload: &Workload,
        left: &[(Step, Option<Fault>)],
    ) -> Result<(), Fault> {
        self.require_none(left, |step| self.stands_in_the_way(step, workload))?;
        if self.newcomer.is_some() {
            let (workload, cpus) = (workload.name().to_owned(), workload.exclusive_cpus());
            self.events.push(Event::Admitted { workload, cpus });
        }
        Ok(())
    }

    /// Fails, with the cause, if a step that is `left` is in the way.
    pub fn require_none(
        &self,
        left: &[(Step, Option<Fault>)],
        is_in_the_way: impl Fn(&Step) -> bool,
    ) -> Result<(), Fault> {
        let in_the_way: Vec<_> = left.iter().filter(|(step, _)| is_in_the_way(step)).collect();
        let Some(&(first, _)) = in_the_way.first() else { return Ok(()) };
        // A step that only waits does so for an earlier one, which has the cause.
        let fault = in_the_way.into_iter().chain(left).find_map(|(_, fault)| fault.clone());
        Err(fault.unwrap_or_else(|| {
            Fault::new(format_args!("could not {}", describe(self.host, first)))
        }))
    }
}
