//! The events to plan: those of each file in turn, less other nodes' pods.

use std::collections::BTreeSet;
use std::path::PathBuf;

use cpuherd_input::PodEvent;

use crate::{load, output};

/// How many node names a notice lists.
const NAMES_SHOWN: usize = 5;

pub fn load(files: &[PathBuf], node: Option<&str>) -> anyhow::Result<Vec<PodEvent>> {
    let (mut events, mut nodes) = (Vec::new(), BTreeSet::new());
    for path in files {
        let mut file = load::manifests(path)?;
        file.notices.iter().for_each(output::notice);
        let named: BTreeSet<_> = file.events.iter().filter_map(|e| e.node_name.as_ref()).collect();
        // A file that names no node holds new pods to try. In any other, such pods are pending.
        let from_cluster = !named.is_empty();
        nodes.extend(named.into_iter().cloned());
        if file.events.is_empty() {
            output::notice(format_args!("{}: it holds no pods", load::name(path)));
        } else if from_cluster && node.is_some() {
            file.events.retain(|event| event.node_name.as_deref() == node);
        }
        events.append(&mut file.events);
    }
    match node {
        Some(node) if !nodes.is_empty() && !nodes.contains(node) => {
            output::notice(format_args!("no pod is on node {node}; they are on {}", some(&nodes)));
        }
        None if nodes.len() > 1 => output::notice(format_args!(
            "the pods of {} nodes are planned as if on one; give --node with one of {}",
            nodes.len(),
            some(&nodes)
        )),
        _ => {}
    }
    Ok(events)
}

fn some(names: &BTreeSet<String>) -> String {
    let shown: Vec<_> = names.iter().take(NAMES_SHOWN).map(String::as_str).collect();
    match names.len() - shown.len() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
