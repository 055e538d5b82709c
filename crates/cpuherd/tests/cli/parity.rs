//! `plan --placement kubelet` against what a real kubelet did.

use std::collections::HashMap;
use std::fs;

use cpuherd_model::{NodeSet, ResourceList};
use serde_json::{Value, json};

use crate::data;
use crate::plan::plan_on;

#[test]
fn the_recorded_decisions_are_reproduced() {
    let paths = fs::read_dir(data("recorded")).unwrap().map(|entry| entry.unwrap().path());
    let scenarios: Vec<_> = paths.filter(|path| path.extension().unwrap() == "jsonl").collect();
    assert!(!scenarios.is_empty());
    for path in scenarios {
        let text = fs::read_to_string(&path).unwrap();
        let lines: Vec<Value> = text.lines().map(|line| line.parse().unwrap()).collect();
        let (head, steps) = lines.split_first().unwrap();
        let mut config = head["config"].clone();
        config["kind"] = "KubeletConfiguration".into();
        let machine = data(&format!("recorded/{}.json", head["topology"].as_str().unwrap()));
        let flags = ["--placement", "kubelet", "-o", "json"];
        let plan = plan_on(&machine, &config.to_string(), &flags, &events(steps)).json();

        let at = path.display();
        assert_eq!(plan["reservedCPUs"], head["start"]["reservedCPUs"], "{at}");
        for part in ["capacity", "allocatable"] {
            assert_eq!(amounts(&plan[part]), amounts(&head["start"][part]), "{at}");
        }
        assert_eq!(plan["steps"].as_array().unwrap().len(), steps.len(), "{at}");
        for (number, recorded) in steps.iter().enumerate() {
            compare(&plan["steps"][number], recorded, &format!("{at}, step {number}"));
        }
    }
}

/// A page size of which there is nothing is as good as none.
fn amounts(list: &Value) -> ResourceList {
    let list: ResourceList = serde_json::from_value(list.clone()).unwrap();
    list.iter().filter(|(_, n)| !n.is_zero()).map(|(kind, n)| (kind.clone(), n)).collect()
}

fn events(steps: &[Value]) -> String {
    let mut pods = HashMap::new();
    let mut event = |step: &Value| {
        if step["op"] == "add" {
            pods.insert(step["pod"]["metadata"]["name"].to_string(), step["pod"].clone());
            return json!({"type": "ADDED", "object": step["pod"]});
        }
        let mut pod = pods[&step["name"].to_string()].clone();
        if step["op"] == "finish" {
            pod["status"] = json!({"phase": "Succeeded"});
        }
        json!({"type": if step["op"] == "finish" { "MODIFIED" } else { "DELETED" }, "object": pod})
    };
    steps.iter().map(|step| event(step).to_string()).collect::<Vec<_>>().join("\n")
}

fn compare(ours: &Value, recorded: &Value, at: &str) {
    for field in ["admitted", "reason", "qosClass"] {
        assert_eq!(ours[field], recorded[field], "{at}: {field}");
    }
    // The checkpoint may still hold part of a refused pod.
    if recorded["admitted"] == false {
        return;
    }
    let checkpoint: Value = recorded["cpuState"].as_str().unwrap().parse().unwrap();
    assert_eq!(ours["sharedCPUs"], checkpoint["defaultCpuSet"], "{at}");
    for (name, sent) in recorded["created"].as_object().into_iter().flatten() {
        let (ours, uid) = (&ours["containers"][name], &recorded["pod"]["metadata"]["uid"]);
        let pinned = if ours["exclusive"] == true { &ours["cpus"] } else { &Value::Null };
        assert_eq!(pinned, &checkpoint["entries"][uid.as_str().unwrap()][name], "{at}: {name}");
        let nodes = |list: &Value| list.as_str().map(|list| list.parse::<NodeSet>().unwrap());
        assert_eq!(nodes(&ours["mems"]), nodes(&sent["cpusetMems"]), "{at}: {name}");
        for field in ["cpuShares", "cpuQuota", "oomScoreAdj"] {
            assert_eq!(ours[field], sent[field], "{at}: {name}: {field}");
        }
        assert_eq!(ours["memoryLimit"], sent["memoryLimitInBytes"], "{at}: {name}");
    }
}
