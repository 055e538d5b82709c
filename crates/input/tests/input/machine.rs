//! Files for `--topology`.

use cpuherd_input::machine;
use cpuherd_model::{Bytes, CpuId, NodeId};

#[test]
fn a_machine_is_sorted_and_reads_back_as_it_is_written() {
    let text = "cpus: [{cpu: 5, numa: 8, coreType: 1, isolated: true}, {cpu: 1, online: false}]
numa:
- {id: 8, distances: [10, 40], hugepages: {2048: 3}}
- {id: 0, distances: [41, 11], memoryBytes: 4096}";
    let read = machine("f", text.as_bytes()).unwrap();
    assert_eq!([read.cpus[0].id, read.cpus[1].id], [CpuId(1), CpuId(5)]);
    assert_eq!((read.numa[0].id, &read.numa[0].distances), (NodeId(0), &Some(vec![11, 41])));
    assert_eq!(read.hugepages()[&Bytes(2 << 20)], Bytes(6 << 20));
    assert_eq!(machine("f", &serde_json::to_vec(&read).unwrap()), Ok(read));
}

#[test]
fn an_impossible_machine_is_refused() {
    let cases = [
        ("kind: Pod", "no online CPU"),
        ("cpus: [{cpu: 0}, {cpu: 0}]", "CPU 0 is listed twice"),
        ("cpus: [{cpu: 4000000000}]", "out of range"),
        ("cpus: [{cpu: 0, soket: 1}]", "did you mean socket?"),
        ("cpus: [{cpu: 0, numa: 1}]\nnuma: [{id: 0}]", "node 1 is not listed"),
        ("cpus: [{cpu: 0}]\nnuma: [{id: 0}, {id: 0}]", "node 0 is listed twice"),
        ("cpus: [{cpu: 0}]\nnuma: [{id: 0, distances: [10, 20]}]", "2 distances for 1 nodes"),
        ("cpus: [{cpu: 0}]\nnuma: [{id: 0, hugepages: {2Mi: 1}}]", "a number of KiB"),
    ];
    for (text, expected) in cases {
        let message = machine("f", text.as_bytes()).unwrap_err().to_string();
        assert!(message.contains(expected), "{text}: {message}");
    }
}
