//! The settings under `kubernetes`, which only cpuherd's own file has.

use cpuherd_model::{KubernetesSettings, Mode, WhenUnplaceable};

use super::set;
use crate::field::Field;

pub fn read(top: Field, settings: &mut KubernetesSettings) {
    let Some(section) = top.get("kubernetes") else { return };
    section.allow_only(&["mode", "whenUnplaceable", "annotationNamespaces"]);
    set(&mut settings.mode, section, "mode", |field| field.one_of(&Mode::NAMES));
    set(&mut settings.when_unplaceable, section, "whenUnplaceable", |field| {
        field.one_of(&[("fail", WhenUnplaceable::Fail), ("share", WhenUnplaceable::Share)])
    });
    let names = section.items_at("annotationNamespaces").filter_map(Field::text);
    settings.annotation_namespaces = names.map(str::to_owned).collect();
}
