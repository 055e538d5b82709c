//! Whatever the real kubelet accepted, cpuherd accepts.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};

#[test]
#[ignore = "needs ../shared"]
fn every_recorded_start_and_pod_is_accepted() {
    let oracle = PathBuf::from(std::env::var_os("CPUHERD_SHARED").unwrap()).join("kubelet-oracle");
    let files = ["scenarios", "startup"].map(|name| fs::read_dir(oracle.join(name)).unwrap());
    let (mut starts, mut pods) = (0, 0);
    for path in files.into_iter().flatten().map(|entry| entry.unwrap().path()) {
        for line in fs::read_to_string(&path).unwrap().lines() {
            let mut record: Value = serde_json::from_str(line).unwrap();
            let name = format!("{} {}", path.display(), record["name"]);
            if record["start"]["started"] == true {
                let topology = format!("topologies/{}.json", record["topology"].as_str().unwrap());
                let machine =
                    cpuherd_input::machine(&topology, &fs::read(oracle.join(&topology)).unwrap());
                record["config"]["kind"] = json!("KubeletConfiguration");
                let text = record["config"].to_string();
                cpuherd_input::settings_on(&name, text.as_bytes(), &machine.unwrap()).unwrap();
                starts += 1;
            } else if record["op"] == "add" {
                let read = cpuherd_input::manifests(&name, record["pod"].to_string().as_bytes());
                let class = read.unwrap().events[0].pod.qos_class().to_string();
                assert!(
                    record["qosClass"].as_str().is_none_or(|recorded| recorded == class),
                    "{line}"
                );
                pods += 1;
            }
        }
    }
    assert!(starts > 100 && pods > 1000, "only {starts} starts and {pods} pods were found");
}
