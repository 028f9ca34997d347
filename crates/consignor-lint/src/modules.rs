//! Parses a crate's files into its module tree.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use syn::visit::Visit;
use syn::{Attribute, Expr, ExprLit, Item, ItemMod, Lit, Meta};

use crate::references::{References, is_test_only};

/// An index into [`ModuleTree::modules`].
pub(crate) type ModuleId = usize;

pub(crate) const ROOT: ModuleId = 0;

/// Returns a file's text, or `None` if the file does not exist.
type ReadFile<'a> = &'a dyn Fn(&Path) -> Option<String>;

#[derive(Default)]
pub(crate) struct Module {
    pub(crate) parent: Option<ModuleId>,
    pub(crate) file: PathBuf,
    /// The path of the module that `file` defines. An inline module has its parent's.
    pub(crate) file_module_path: Vec<String>,
    pub(crate) children: HashMap<String, ModuleId>,
    /// The defining module of each item. It is this module, except for `#[macro_export]` macros in the root.
    pub(crate) items: HashMap<String, ModuleId>,
    /// Whether a macro invocation may define items that are missing from `items`.
    pub(crate) has_item_macros: bool,
    pub(crate) references: References,
}

/// The modules of one library or binary target, without its `#[cfg(test)]` items.
pub(crate) struct ModuleTree {
    pub(crate) modules: Vec<Module>,
}

impl ModuleTree {
    pub(crate) fn load(root_file: &Path, read_file: ReadFile) -> Result<Self, String> {
        let root =
            Module { file: root_file.into(), file_module_path: vec!["crate".into()], ..Module::default() };
        let mut tree = Self { modules: vec![root] };
        tree.load_file(ROOT, &get_parent_directory(root_file), read_file)?;
        Ok(tree)
    }

    /// `directory` contains the files of the module's children.
    fn load_file(&mut self, id: ModuleId, directory: &Path, read_file: ReadFile) -> Result<(), String> {
        let file = &self.modules[id].file;
        let text = read_file(file).ok_or_else(|| format!("cannot read {}", file.display()))?;
        let syntax = syn::parse_file(&text)
            .map_err(|error| format!("{}:{}: {error}", file.display(), error.span().start().line))?;
        if is_test_only(&syntax.attrs) {
            return Ok(());
        }
        self.add_items(id, &syntax.items, directory, read_file)
    }

    fn add_items(
        &mut self,
        id: ModuleId,
        items: &[Item],
        directory: &Path,
        read_file: ReadFile,
    ) -> Result<(), String> {
        for item in items {
            let (attributes, ident) = get_attributes_and_ident(item);
            if is_test_only(attributes) {
                continue;
            }
            if let Item::Mod(child) = item {
                self.add_child(id, child, directory, read_file)?;
                continue;
            }
            self.modules[id].references.visit_item(item);
            self.modules[id].has_item_macros |= matches!(item, Item::Macro(_)) && ident.is_none();
            if let Some(ident) = ident {
                self.modules[id].items.insert(ident.to_string(), id);
                if attributes.iter().any(|attribute| attribute.path().is_ident("macro_export")) {
                    self.modules[ROOT].items.insert(ident.to_string(), id);
                }
            }
        }
        Ok(())
    }

    fn add_child(
        &mut self,
        parent: ModuleId,
        item: &ItemMod,
        directory: &Path,
        read_file: ReadFile,
    ) -> Result<(), String> {
        let id = self.modules.len();
        let name = item.ident.to_string();
        let mut child_directory = directory.join(name.trim_start_matches("r#"));
        let mut file = self.modules[parent].file.clone();
        let mut file_module_path = self.modules[parent].file_module_path.clone();
        if item.content.is_none() {
            file_module_path.push(name.clone());
            if let Some(relative_path) = get_path_attribute(&item.attrs) {
                file = get_parent_directory(&file).join(relative_path);
                child_directory = get_parent_directory(&file);
            } else if read_file(&child_directory.join("mod.rs")).is_some() {
                file = child_directory.join("mod.rs");
            } else {
                file = child_directory.with_extension("rs");
            }
        }
        self.modules[parent].children.insert(name, id);
        self.modules.push(Module { parent: Some(parent), file, file_module_path, ..Module::default() });
        match &item.content {
            Some((_, items)) => self.add_items(id, items, &child_directory, read_file),
            None => self.load_file(id, &child_directory, read_file),
        }
    }
}

fn get_parent_directory(file: &Path) -> PathBuf {
    file.parent().map(PathBuf::from).unwrap_or_default()
}

/// Returns the value of `#[path = ".."]`.
fn get_path_attribute(attributes: &[Attribute]) -> Option<String> {
    attributes.iter().find_map(|attribute| {
        if let Meta::NameValue(pair) = &attribute.meta
            && pair.path.is_ident("path")
            && let Expr::Lit(ExprLit { lit: Lit::Str(value), .. }) = &pair.value
        {
            return Some(value.value());
        }
        None
    })
}

fn get_attributes_and_ident(item: &Item) -> (&[Attribute], Option<&syn::Ident>) {
    match item {
        Item::Const(item) => (&item.attrs, Some(&item.ident)),
        Item::Enum(item) => (&item.attrs, Some(&item.ident)),
        Item::Fn(item) => (&item.attrs, Some(&item.sig.ident)),
        Item::Impl(item) => (&item.attrs, None),
        Item::Macro(item) => (&item.attrs, item.ident.as_ref()),
        Item::Mod(item) => (&item.attrs, Some(&item.ident)),
        Item::Static(item) => (&item.attrs, Some(&item.ident)),
        Item::Struct(item) => (&item.attrs, Some(&item.ident)),
        Item::Trait(item) => (&item.attrs, Some(&item.ident)),
        Item::Type(item) => (&item.attrs, Some(&item.ident)),
        Item::Union(item) => (&item.attrs, Some(&item.ident)),
        _ => (&[], None),
    }
}
