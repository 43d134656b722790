//! Hive-style partition columns, whose values are in directory names: `day=2024-01-31/`.

use indexmap::IndexMap;
use percent_encoding::percent_decode_str;
use tailrace_codec::value::ValueNormalizer;
use tailrace_formats::file::{
    FileReadPlan, RowFilter, find_column, find_name_index, infer_partition_type, rename_column,
};
use tailrace_model::{Column, DataType, Error, Result, SchemaChanges, SelectList, StringList, TableConfig};

use super::listing::Glob;

const NULL_VALUE: &str = "__HIVE_DEFAULT_PARTITION__";

pub struct PartitionColumns<'a> {
    config: &'a TableConfig,
    pub columns: Vec<Column>,
    /// A partition column that is not loaded, because `schema_changes: fail` forbids adding columns.
    pub omitted_column: Option<String>,
}

/// The column names and values in a path, each with the offset of its directory.
fn parse_path(config: &TableConfig, path: &str) -> impl Iterator<Item = (usize, String, Option<String>)> {
    let directories = path.rsplit_once('/').map_or("", |(directories, _)| directories).split('/');
    let with_offsets = directories.scan(0, |next_offset, directory| {
        Some((std::mem::replace(next_offset, *next_offset + directory.len() + 1), directory))
    });
    with_offsets.filter_map(|(offset, directory)| {
        let (name, value) = directory.split_once('=').filter(|(name, _)| !name.is_empty())?;
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        Some((offset, rename_column(config, &decode(name)).to_owned(), (value != NULL_VALUE).then(|| decode(value))))
    })
}

impl<'a> PartitionColumns<'a> {
    pub fn discover(config: &'a TableConfig, glob: &Glob, expected_columns: &[Column], paths: &[&str]) -> Result<Self> {
        let expected_names = expected_columns.iter().map(|column| &column.name);
        let selected_names = if let Some(SelectList::Columns(names)) = &config.select { &names[..] } else { &[] };
        let key_names = StringList::as_slice_or_empty(&config.key);
        let filter_names = RowFilter::list_column_names(config.filter.as_deref())?;
        let used_names: Vec<_> = expected_names.chain(selected_names).chain(key_names).chain(&filter_names).collect();
        let can_add_columns = expected_columns.is_empty() || config.schema_changes != Some(SchemaChanges::Fail);
        let mut values = IndexMap::<_, Vec<_>>::new();
        let mut omitted_column = None;
        for (offset, name, value) in paths.iter().flat_map(|path| parse_path(config, path)) {
            let is_below_wildcard = offset >= glob.base_directory.len();
            if (is_below_wildcard && can_add_columns) || find_name_index(&used_names, &name).is_some() {
                values.entry(name).or_default().extend(value);
            } else if is_below_wildcard {
                omitted_column = Some(name);
            }
        }
        let columns = values.into_iter().map(|(name, values)| match find_column(expected_columns, &name) {
            Some(column) => column.clone(),
            None => Column::new(name, DataType::from_name(infer_partition_type(&values))),
        });
        Ok(Self { config, columns: columns.collect(), omitted_column })
    }

    /// Returns the partition values in `path`, each with its index in `names`.
    fn read_values(&self, path: &str, names: &[&String]) -> Vec<(usize, Option<String>)> {
        let values = parse_path(self.config, path).filter(|(_, name, _)| find_column(&self.columns, name).is_some());
        values.filter_map(|(_, name, value)| Some((find_name_index(names, &name)?, value))).collect()
    }

    /// Removes the `items` whose partition values cannot match `where`.
    pub fn prune_paths<T>(&self, items: &mut Vec<T>, get_path: impl Fn(&T) -> &str) -> Result<()> {
        let filter = RowFilter::bind(self.config.filter.as_deref(), &self.columns)?;
        let names: Vec<_> = self.columns.iter().map(|column| &column.name).collect();
        items.retain(|item| !filter.excludes_values(&self.read_values(get_path(item), &names)));
        Ok(())
    }

    /// See [`tailrace_formats::file::FileRange::constants`]. `path` is `file_path` before the file was archived.
    pub fn list_constants(&self, plan: &FileReadPlan, file_path: &str, path: &str) -> Result<Vec<(usize, String)>> {
        let names: Vec<_> = plan.read_columns.iter().map(|read_column| &read_column.column.name).collect();
        let values = self.read_values(path, &names).into_iter().filter_map(|(index, value)| Some((index, value?)));
        let check_value = |(index, value): (usize, String)| {
            let Column { name, data_type } = &plan.read_columns[index].column;
            match ValueNormalizer::new(data_type).try_normalize(&value) {
                Some(_) => Ok((index, value)),
                None => Err(Error::permanent(format!(
                    "{file_path}: the directory's value \"{value}\" does not fit {data_type}, the type of \"{name}\""
                ))),
            }
        };
        values.map(check_value).collect()
    }
}
