//! Times `write(convert(read(rows)))` on one core, with no database or socket: `data_path FILE NAME=TYPE...`.
//!
//! The file is `COPY` text. It is read a row at a time, as a server sends it, and what is written must equal it.

use std::time::Instant;

use bytes::Bytes;
use futures::{TryStreamExt, stream};
use tailrace_codec::convert::Converter;
use tailrace_codec::text::{self, CopyTextDecoder};
use tailrace_model::{Column, Result, SourcePlan, TableConfig, TargetColumn, TargetPlan};

const USAGE: &str = "usage: data_path FILE NAME=TYPE...";

fn parse_column(argument: String) -> Result<Column> {
    let (name, data_type) = argument.split_once('=').expect(USAGE);
    Ok(Column::new(name, data_type.parse()?))
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let file = Bytes::from(tailrace_connector_api::read_file(&arguments.next().expect(USAGE))?);
    let columns: Vec<_> = arguments.map(parse_column).collect::<Result<_>>()?;
    let targets = columns.iter().map(|column| TargetColumn { column: column.clone(), may_widen: false }).collect();
    let schema = text::build_schema(&columns);
    let source = SourcePlan { columns, ..SourcePlan::default() };
    let target = TargetPlan { columns: targets, ..TargetPlan::default() };
    let converter = Converter::from_plans(&TableConfig::default(), &source, &target);
    let rows: Vec<_> = file.split_inclusive(|byte| *byte == b'\n').map(|row| Ok(file.slice_ref(row))).collect();

    let row_count = rows.len();
    let started = Instant::now();
    let mut expected = &file[..];
    let mut row_batches = CopyTextDecoder::new(schema).decode_stream(stream::iter(rows));
    while let Some(row_batch) = row_batches.try_next().await? {
        let written = text::encode(&converter.convert(row_batch)?.batch);
        expected = expected.strip_prefix(&written[..]).expect("the rows have changed");
    }
    assert!(expected.is_empty(), "rows are missing");
    println!("{}", row_count as f64 / started.elapsed().as_secs_f64());
    Ok(())
}
