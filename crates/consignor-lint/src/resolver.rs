//! Resolves each path through `use` items to the module that defines its target.

use crate::modules::{Module, ModuleId, ModuleTree, ROOT};
use crate::references::SourcePath;

/// A reference from one file to an item that another file defines.
pub(crate) struct Import<'a> {
    pub(crate) importer: &'a Module,
    pub(crate) definer: &'a Module,
    pub(crate) path: &'a SourcePath,
}

/// What a name must denote. A module and a function can have the same name.
#[derive(Clone, Copy, PartialEq)]
enum Namespace {
    Module,
    Item,
}

/// Returns all imports between the files of `tree`. Within a module, `use` items come first.
pub(crate) fn resolve_imports(tree: &ModuleTree) -> Vec<Import<'_>> {
    let mut resolver = Resolver { modules: &tree.modules, active_lookups: Vec::new() };
    let mut imports = Vec::new();
    for (id, importer) in tree.modules.iter().enumerate() {
        let use_leaves = importer.references.use_leaves.iter().filter(|leaf| !leaf.is_reexport);
        let use_paths = use_leaves.map(|leaf| (&leaf.path, leaf.binding.is_none()));
        for (path, is_glob) in use_paths.chain(importer.references.paths.iter().map(|path| (path, false))) {
            // Importing a module by name is no dependency: the paths that start with that name are.
            let glob_module = is_glob.then(|| resolver.resolve_path(id, &path.segments, Namespace::Module));
            let definer =
                glob_module.flatten().or_else(|| resolver.resolve_path(id, &path.segments, Namespace::Item));
            if let Some(definer) = definer.map(|id| &tree.modules[id])
                && definer.file != importer.file
            {
                imports.push(Import { importer, definer, path });
            }
        }
    }
    imports
}

struct Resolver<'a> {
    modules: &'a [Module],
    /// The lookups on the call stack. Globs can be mutually recursive.
    active_lookups: Vec<(ModuleId, &'a str, Namespace)>,
}

impl<'a> Resolver<'a> {
    /// Returns the module that `segments` denote (`Namespace::Module`) or that defines the item they denote
    /// (`Namespace::Item`). Returns `None` for a local variable and for a path into another crate.
    fn resolve_path(
        &mut self,
        scope: ModuleId,
        segments: &'a [String],
        namespace: Namespace,
    ) -> Option<ModuleId> {
        let mut module = scope;
        for (index, name) in segments.iter().enumerate() {
            let is_item = namespace == Namespace::Item && index + 1 == segments.len();
            let child = match name.as_str() {
                "crate" => Some(ROOT),
                "self" => Some(module),
                "super" => self.modules[module].parent,
                _ if is_item => None,
                _ => self.resolve_name(module, name, Namespace::Module),
            };
            match child {
                Some(child) => module = child,
                None if namespace == Namespace::Module => return None,
                // The remaining segments are variants or associated items.
                None => {
                    let is_generated = index > 0 && self.may_be_generated(module, name);
                    return self
                        .resolve_name(module, name, Namespace::Item)
                        .or(is_generated.then_some(module));
                }
            }
        }
        (namespace == Namespace::Module).then_some(module)
    }

    /// Whether only a macro invocation in module `id` can have defined `name`.
    fn may_be_generated(&self, id: ModuleId, name: &str) -> bool {
        let module = &self.modules[id];
        let mut bindings = module.references.use_leaves.iter().filter_map(|leaf| leaf.binding.as_deref());
        module.has_item_macros
            && !module.children.contains_key(name)
            && !bindings.any(|binding| binding == name)
    }

    fn resolve_name(&mut self, id: ModuleId, name: &'a str, namespace: Namespace) -> Option<ModuleId> {
        let module = &self.modules[id];
        let definitions = match namespace {
            Namespace::Module => &module.children,
            Namespace::Item => &module.items,
        };
        if let Some(definition) = definitions.get(name) {
            return Some(*definition);
        }
        if self.active_lookups.contains(&(id, name, namespace)) {
            return None;
        }
        self.active_lookups.push((id, name, namespace));
        let leaves = &module.references.use_leaves;
        // A named import shadows all globs.
        let is_named = leaves.iter().any(|leaf| leaf.binding.as_deref() == Some(name));
        let target = leaves.iter().find_map(|leaf| match &leaf.binding {
            Some(binding) if binding == name => self.resolve_path(id, &leaf.path.segments, namespace),
            None if !is_named => {
                let glob_module = self.resolve_path(id, &leaf.path.segments, Namespace::Module)?;
                self.resolve_name(glob_module, name, namespace)
            }
            _ => None,
        });
        self.active_lookups.pop();
        target
    }
}
