//! The forms that sysfs writes: lists, masks and numbers.

use std::io::{Error, ErrorKind};

use cpuherd_model::{CpuId, CpuSet};

use crate::{FileError, Root};

pub const CPUS: &str = "/sys/devices/system/cpu";
pub const NODES: &str = "/sys/devices/system/node";

/// The words in the mask of the largest machine that a [`CpuSet`] can name.
const LONGEST_MASK: u32 = 2048;

#[derive(Clone, Copy)]
pub struct Sysfs<'a>(pub &'a Root);

impl Sysfs<'_> {
    pub fn required_list(self, path: &str) -> Result<CpuSet, FileError> {
        let cpus = self.parse_list(path, &self.0.read_text(path)?)?;
        if cpus.is_empty() { Err(self.invalid(path, "it names no CPU")) } else { Ok(cpus) }
    }

    pub fn list(self, path: &str) -> Result<Option<CpuSet>, FileError> {
        self.0.read_optional(path)?.map(|text| self.parse_list(path, &text)).transpose()
    }

    /// Old kernels have only the mask.
    pub fn list_or_mask(self, list: &str, mask: &str) -> Result<Option<CpuSet>, FileError> {
        self.list(list)?.map_or_else(|| self.mask(mask), |cpus| Ok(Some(cpus)))
    }

    pub fn mask(self, mask: &str) -> Result<Option<CpuSet>, FileError> {
        let parse = |text: String| {
            parse_mask(&text).ok_or_else(|| self.invalid(mask, "it is not a hexadecimal CPU mask"))
        };
        self.0.read_optional(mask)?.map(parse).transpose()
    }

    /// A detail that the kernel may withhold, by an absent file, an error or -1.
    pub fn number(self, path: &str) -> Option<u32> {
        self.0.read_text(path).ok()?.parse().ok()
    }

    pub fn invalid(self, path: &str, why: &str) -> FileError {
        self.0.error("understand", path, Error::new(ErrorKind::InvalidData, why))
    }

    fn parse_list(self, path: &str, text: &str) -> Result<CpuSet, FileError> {
        text.parse().map_err(|_| self.invalid(path, "it is not a CPU list such as 0-3,8"))
    }
}

/// Words of 32 bits, the most significant first: `00000001,000000ff`.
pub fn parse_mask(text: &str) -> Option<CpuSet> {
    let mut cpus = CpuSet::new();
    for (word, position) in text.rsplit(',').zip(0..) {
        let bits = u32::from_str_radix(word, 16).ok().filter(|_| position < LONGEST_MASK)?;
        let set = (0..32).filter(|bit| bits >> bit & 1 == 1);
        cpus.extend(set.map(|bit| CpuId(32 * position + bit)));
    }
    Some(cpus)
}
