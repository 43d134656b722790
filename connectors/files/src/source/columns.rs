//! Resolves the columns of a file load from `columns`, the existing target, or the files.

use tailrace_connector_api::PlanContext;
use tailrace_formats::file::{
    AMBIGUOUS_DATE_TYPE, AMBIGUOUS_NUMBER_TYPE, FileReadPlan, InferredSchema, NAN_TYPE, ReadColumn, RowFilter,
    TypeOrigin, find_name_index, get_format,
};
use tailrace_model::{
    AuditColumn, Column, DataType, Error, Result, SelectList, SourcePlan, TableSpec, map_join, missing_column_error,
};

/// Returns the configured `columns`, or else the existing target's non-audit columns. Empty if neither exists.
pub fn list_expected_columns(table: &TableSpec, context: PlanContext<'_>) -> Vec<Column> {
    let audit_columns = table.config.audit_columns.iter().flatten();
    let is_audit = |column: &Column| audit_columns.clone().any(|audit| audit.to_column().name == column.name);
    match &table.config.columns {
        Some(configured) => configured.iter().map(|(name, data_type)| Column::new(name, data_type.clone())).collect(),
        None => context.target_columns.iter().filter(|column| !is_audit(column)).cloned().collect(),
    }
}

/// Sets `read_plan`'s columns, and returns a plan with only column fields set. `loaded_names` are the previous load's.
pub fn resolve_columns(
    loaded_names: &[String],
    read_plan: &mut FileReadPlan,
    schema: &mut InferredSchema,
    partition_columns: &[Column],
) -> Result<SourcePlan> {
    let format = get_format(read_plan.format);
    let has_files = !schema.columns.is_empty() && schema.stored_bytes > 0;
    for column in partition_columns {
        if find_name_index(schema.columns.keys(), &column.name).is_none() {
            schema.columns.insert(column.name.clone(), Some(column.data_type.clone()));
            schema.unchecked_columns.push(column.name.clone());
        }
    }
    // A JSON field may be absent from the sample.
    if has_files
        && !format.has_optional_fields()
        && let Some(renames) = &read_plan.config.rename
        && let Some((name, _)) = renames.iter().find(|(_, new_name)| !schema.columns.contains_key(*new_name))
    {
        return Err(Error::permanent(format!("`rename`: the files have no column \"{name}\"")));
    }
    for data_type in schema.columns.values_mut().flatten().filter(|data_type| data_type.name == NAN_TYPE) {
        *data_type = DataType::from_name("text");
    }
    let mut notes = std::mem::take(&mut schema.notes);
    let FileReadPlan { config, expected_columns, .. } = &*read_plan;
    let file_columns = &schema.columns;
    let expected_names: Vec<_> = expected_columns.iter().map(|column| column.name.as_str()).collect();
    // A column that has an exact match in the files is not also matched by a normalized name.
    let can_match = |name: &str, matched: &str| name == matched || !file_columns.contains_key(matched);
    let find_match =
        |name: &String| find_name_index(&expected_names, name).filter(|index| can_match(name, expected_names[*index]));
    let matched_indexes: Vec<_> = file_columns.keys().map(find_match).collect();
    let mut all_columns = Vec::new();
    if config.columns.is_some() {
        for (index, column) in expected_columns.iter().enumerate() {
            let file_index = matched_indexes.iter().position(|matched| *matched == Some(index));
            let file_type = file_index.and_then(|index| file_columns[index].as_ref()).filter(|_| format.has_schema());
            let column = Column::new(&column.name, file_type.unwrap_or(&column.data_type).clone());
            all_columns.push(ReadColumn { column, type_origin: TypeOrigin::Configured });
        }
        let omitted = file_columns.keys().zip(&matched_indexes).filter(|(_, matched)| matched.is_none());
        let omitted_names = map_join(omitted, ", ", |(name, _)| format!("\"{name}\""));
        notes.extend((!omitted_names.is_empty()).then(|| format!("`columns` leaves out the files' {omitted_names}")));
    } else {
        for ((name, file_type), matched) in file_columns.iter().zip(&matched_indexes) {
            let file_type = file_type.clone().unwrap_or_else(|| DataType::from_name("text"));
            let (column, type_origin) = match matched.map(|index| &expected_columns[index]) {
                Some(matched) if format.has_schema() => (Column::new(&matched.name, file_type), TypeOrigin::Inferred),
                Some(matched) => (matched.clone(), TypeOrigin::Target),
                None => (Column::new(name, file_type), TypeOrigin::Inferred),
            };
            all_columns.push(ReadColumn { column, type_origin });
        }
        // A previously loaded JSON field that is absent from every object loads as NULL; it is not a dropped column.
        for (index, column) in expected_columns.iter().enumerate() {
            let is_absent = format.has_optional_fields() && !matched_indexes.contains(&Some(index));
            if is_absent && loaded_names.contains(&column.name) {
                all_columns.push(ReadColumn { column: column.clone(), type_origin: TypeOrigin::Target });
            }
        }
    }

    let columns = || all_columns.iter().map(|read_column| &read_column.column);
    let names: Vec<_> = columns().map(|column| column.name.clone()).collect();
    let find_index =
        |key: &str, name: &str| find_name_index(&names, name).ok_or_else(|| missing_column_error(key, name, columns()));
    let mut selected_indexes: Vec<_> = match &config.select {
        Some(SelectList::Columns(list)) => list.iter().map(|name| find_index("select", name)).collect::<Result<_>>()?,
        _ => (0..all_columns.len()).collect(),
    };
    let mut output_columns: Vec<_> = selected_indexes.iter().map(|index| all_columns[*index].column.clone()).collect();
    for name in RowFilter::list_column_names(config.filter.as_deref())? {
        let index = find_index("where", &name)?;
        selected_indexes.extend((!selected_indexes.contains(&index)).then_some(index));
    }
    read_plan.column_names = names;
    read_plan.read_columns = selected_indexes.iter().map(|index| all_columns[*index].clone()).collect();
    if read_plan.config.has_file_column() {
        let column = AuditColumn::File.to_column();
        if output_columns.iter().any(|candidate| candidate.name == column.name) {
            let message = "`audit_columns`: the files have a column \"_file\"; give it another name with `rename`";
            return Err(Error::permanent(message));
        }
        let read_column = ReadColumn { column: column.clone(), type_origin: TypeOrigin::Configured };
        read_plan.read_columns.insert(output_columns.len(), read_column);
        read_plan.path_columns.push(column.name.clone());
        output_columns.push(column);
    }
    read_plan.output_column_count = output_columns.len();
    read_plan.record_inferred_schema(schema);
    let resolved = read_plan.list_columns();
    if let Some(Column { name, .. }) = resolved.iter().find(|column| column.data_type.name == AMBIGUOUS_DATE_TYPE) {
        return Err(Error::permanent(format!(
            "the dates of \"{name}\" may have the day or the month first; set `date_format` to \"%d/%m/%Y\" or \"%m/%d/%Y\", with their separator"
        )));
    }
    if let Some(Column { name, .. }) = resolved.iter().find(|column| column.data_type.name == AMBIGUOUS_NUMBER_TYPE) {
        return Err(Error::permanent(format!(
            "the separators in the numbers of \"{name}\" may be decimal marks or may group digits; set `decimal` to \",\" or \".\""
        )));
    }
    RowFilter::new(read_plan)?;
    let is_unchecked = |column: &&ReadColumn| {
        read_plan.path_columns.contains(&column.column.name) || format.needs_value_check(column, schema)
    };
    let unchecked = read_plan.read_columns.iter().filter(is_unchecked);
    read_plan.unchecked_columns = unchecked.map(|read_column| read_column.column.name.clone()).collect();
    let unvalidated_columns = read_plan.unchecked_columns.clone();
    Ok(SourcePlan { columns: output_columns, unvalidated_columns, notes, ..SourcePlan::default() })
}
