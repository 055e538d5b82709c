//! Numbers in sentences.

pub(crate) fn plural(count: usize) -> &'static str {
    if count == 1 { "" } else { "s" }
}

/// `1 thread`, or `2 threads`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", plural(count))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{CpuSet, NodeSet};

    #[test]
    fn only_one_is_singular() {
        assert_eq!([0, 1, 2].map(|count| counted(count, "IRQ")), ["0 IRQs", "1 IRQ", "2 IRQs"]);
        let (cpus, nodes): (CpuSet, NodeSet) = ("2-3".parse().unwrap(), "1".parse().unwrap());
        assert_eq!(format!("{cpus:#} on {nodes:#}: {cpus}"), "CPUs 2-3 on node 1: 2-3");
    }
}
