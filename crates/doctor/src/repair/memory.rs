//! The memory checkpoint for today's totals, with every block that still fits.

use std::collections::BTreeMap;

use cpuherd_kubelet::checkpoint::{Block, MemoryState, NodeState, Owner};
use cpuherd_kubelet::startup::idle_nodes;
use cpuherd_model::{Bytes, Machine, MemoryPolicy, NodeId, QosClass, Resource};

use super::{Move, Rewrite};
use crate::case::Case;
use crate::containers::Container;

pub(super) fn rewrite(case: &Case) -> Option<Rewrite> {
    let file = case.memory_file.as_ref().filter(|file| !file.has_pod_entries)?;
    let mut state =
        MemoryState { policy: case.memory_policy_name()?.to_owned(), ..MemoryState::default() };
    let mut rewrite = Rewrite::default();
    if case.settings.memory_policy == MemoryPolicy::Static {
        let machine = case.machine_for_memory()?;
        let mut blocks = file.state.blocks.clone();
        for one in case.containers() {
            let Some((owner, live)) = one.owner().zip(live_blocks(case, machine, one)) else {
                continue;
            };
            // A sound entry knows what a cgroup does not, such as memory shared with an init container.
            if !file.is_intact() || !blocks.contains_key(&owner) {
                blocks.insert(owner, live);
            }
        }
        state.nodes = idle_nodes(machine, &case.settings);
        let mut blocks: Vec<(Owner, Vec<Block>)> = blocks.into_iter().collect();
        blocks.sort_by_key(|(owner, _)| !case.may_be_running(owner));
        for (owner, blocks) in blocks {
            if let Some(nodes) = with_blocks(&state.nodes, &blocks) {
                state.nodes = nodes;
                state.blocks.insert(owner, blocks);
            } else if case.may_be_running(&owner) {
                let why = "its memory no longer fits its NUMA nodes, so the kubelet will book it elsewhere or reject the pod";
                rewrite.moves.push(Move::new(case.name_of(&owner), why));
            }
        }
    } else if !file.state.blocks.is_empty() {
        rewrite
            .notes
            .push("Running containers stay on their memory nodes until they restart.".to_owned());
    }
    rewrite.text = state.write(case.version);
    Some(rewrite)
}

/// The tables with `blocks` booked, if they fit and tie no node into a second group.
fn with_blocks(
    nodes: &BTreeMap<NodeId, NodeState>,
    blocks: &[Block],
) -> Option<BTreeMap<NodeId, NodeState>> {
    let mut nodes = nodes.clone();
    for block in blocks {
        let is_tied_elsewhere = |id| {
            nodes.get(id).is_some_and(|node| node.assignments > 0 && node.cells != block.nodes)
        };
        if block.nodes.iter().any(is_tied_elsewhere)
            || MemoryState::book(&mut nodes, block)? > Bytes(0)
        {
            return None;
        }
    }
    Some(nodes)
}

fn live_blocks(case: &Case, machine: &Machine, one: &Container) -> Option<Vec<Block>> {
    let mems = one
        .cgroup
        .mems
        .as_ref()
        .filter(|mems| one.qos == QosClass::Guaranteed && !mems.is_empty())?;
    // On v1 a container that was given no nodes has them all.
    let is_unified = case.node.cgroups.as_ref()?.unified;
    if !is_unified && mems.len() > 1 && *mems == machine.memory_nodes() {
        return None;
    }
    // A cgroup rounds its limit down to whole pages, so the kubelet's own record is better.
    let amounts: Vec<(Resource, Bytes)> = if let Some(resources) = &one.resources {
        let memory = resources.requests.iter().filter(|(resource, _)| resource.is_memory());
        memory.map(|(resource, amount)| (resource.clone(), amount.to_bytes())).collect()
    } else {
        let pages = one
            .cgroup
            .hugepage_limits
            .iter()
            .map(|(&size, &limit)| (Resource::HugePages(size), limit));
        std::iter::once((Resource::Memory, one.cgroup.memory_limit?)).chain(pages).collect()
    };
    let block = |(resource, size): (Resource, Bytes)| Block {
        nodes: mems.iter().collect(),
        resource: resource.to_string(),
        size,
    };
    Some(amounts.into_iter().map(block).collect())
}
