//! Many nodes side by side, with the odd ones named.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use cpuherd_kubelet::configuration::{Configuration, Origin, comparable, leaves, restart_hash};
use serde::Serialize;
use serde_json::Value;

use super::arguments::Arguments;
use crate::options::{Common, Status};
use crate::output;

/// Settings that are meant to differ from node to node.
const PER_NODE: [&str; 4] = ["address", "healthzBindAddress", "podCIDR", "providerID"];
const MOST_NAMES_SHOWN: usize = 3;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct FleetReport<'a> {
    nodes: Vec<FleetNode<'a>>,
    differences: Vec<FleetDifference<'a>>,
    /// The nodes that are in a minority on some setting.
    odd_nodes: BTreeSet<&'a str>,
}

#[derive(Serialize)]
struct FleetNode<'a> {
    name: &'a str,
    hash: String,
}

#[derive(Serialize)]
struct FleetDifference<'a> {
    key: String,
    /// The commonest first.
    values: Vec<NodeGroup<'a>>,
}

/// The nodes that agree on a value.
#[derive(Serialize)]
struct NodeGroup<'a> {
    value: &'a Value,
    nodes: Vec<&'a str>,
    /// On the first of them.
    origin: Option<&'a Origin>,
}

pub fn show(
    nodes: &[(String, Configuration)],
    arguments: &Arguments,
    common: &Common,
) -> anyhow::Result<Status> {
    let (differences, others): (Vec<_>, Vec<_>) =
        differences(nodes).into_iter().partition(|difference| arguments.wants(&difference.key));
    let minorities = differences.iter().flat_map(|difference| {
        let most = difference.values[0].nodes.len();
        difference.values.iter().filter(move |camp| camp.nodes.len() < most)
    });
    let odd_nodes = minorities.flat_map(|camp| camp.nodes.iter().copied()).collect();
    let nodes =
        nodes.iter().map(|(name, it)| FleetNode { name, hash: restart_hash(&it.effective) });
    let answer = FleetReport { nodes: nodes.collect(), differences, odd_nodes };

    let hash_line = |node: &FleetNode| format!("{}  {}\n", node.hash, output::line(node.name));
    output::answer(common.output, &answer, || {
        if arguments.hash {
            answer.nodes.iter().map(hash_line).collect()
        } else {
            text(&answer, others.len())
        }
    })?;
    let agree = if arguments.hash {
        answer.nodes.windows(2).all(|pair| pair[0].hash == pair[1].hash)
    } else {
        answer.differences.is_empty()
    };
    Ok(if agree { Status::YES } else { Status::NO })
}

fn differences(nodes: &[(String, Configuration)]) -> Vec<FleetDifference<'_>> {
    let settings: Vec<_> = nodes.iter().map(|(_, node)| leaves(&node.effective)).collect();
    let keys: BTreeSet<&String> = settings.iter().flat_map(BTreeMap::keys).collect();
    let difference = |key: &String| {
        let mut camps = BTreeMap::new();
        for ((name, node), settings) in nodes.iter().zip(&settings) {
            let value = settings.get(key).copied().unwrap_or(&Value::Null);
            let first = || NodeGroup { value, nodes: Vec::new(), origin: node.origins.get(key) };
            camps.entry(comparable(key, value)).or_insert_with(first).nodes.push(name);
        }
        let mut values: Vec<_> = camps.into_values().collect();
        values.sort_by_key(|camp| Reverse(camp.nodes.len()));
        (values.len() > 1).then(|| FleetDifference { key: key.clone(), values })
    };
    keys.into_iter()
        .filter(|key| !PER_NODE.contains(&key.as_str()))
        .filter_map(difference)
        .collect()
}

fn text(answer: &FleetReport, other_differences: usize) -> String {
    let rows = answer.differences.iter().flat_map(|difference| {
        let keys = std::iter::once(difference.key.as_str()).chain(std::iter::repeat(""));
        difference.values.iter().zip(keys).map(|(camp, key)| {
            let origin = camp.origin.map(ToString::to_string).unwrap_or_default();
            [key.to_owned(), output::setting(camp.value), some_of(&camp.nodes), origin]
        })
    });
    let mut sections = vec![if answer.differences.is_empty() {
        format!("All {} nodes agree.", answer.nodes.len())
    } else {
        output::table(["SETTING", "VALUE", "NODES", "FROM"], rows)
    }];
    if !answer.odd_nodes.is_empty() {
        let names = Vec::from_iter(answer.odd_nodes.clone()).join(", ");
        sections.push(format!("Odd ones out: {}", output::line(names)));
    }
    if other_differences > 0 {
        sections.push(format!(
            "Differences not about resources: {other_differences}; --all shows them."
        ));
    }
    sections.join("\n\n")
}

fn some_of(names: &[&str]) -> String {
    match names {
        [first, others @ ..] if names.len() > MOST_NAMES_SHOWN => {
            format!("{first} and {} more", others.len())
        }
        _ => names.join(", "),
    }
}
