use insta::assert_snapshot;
use serde_json::Value;

use crate::{check, json};

const MODEL: &str = "gpt2 --cluster tpu-v5e:4 --memory 512MiB";
const REQUESTS: &str = "--prompt 256 --generate 65";

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

#[test]
fn a_service_on_one_slice_shares_its_time_between_the_phases() {
    assert_snapshot!(check(&format!("serve {MODEL} {REQUESTS}")), @r"
    status 0
    Requests  256 tokens in and 65 out; 1455.726 a second
    Latency   628 us to the first token, and 859 us for each after it
    Speed     23656 tokens a second for each chip
    Batch     80; the largest whose cache fits is 80
    Prefill   tpu-v5e:2x2, --parallel dp=4, busy 23%
              628 us for 4 sequences, in 475 MiB of 512 MiB
    Decode    tpu-v5e:2x2, --parallel dp=4, busy 77%
              663 us for 80 sequences, in 510 MiB of 512 MiB
    ");
    let service = json(&format!("serve {MODEL} {REQUESTS} --parallel tp=4 --batch 8"));
    let step = |options: &str| number(&json(&format!("plan {MODEL} --parallel tp=4 {options}"))["step_seconds"]);
    let (prefill, decode) =
        (step("--step prefill --batch 1 --seq 256"), step("--step decode --batch 8 --seq 321 --context 288"));
    assert_eq!(number(&service["first_token_seconds"]), prefill);
    // Eight requests take eight prefills, and 64 steps of decoding.
    let round = 8.0 * prefill + 64.0 * decode;
    assert!((number(&service["token_seconds"]) * 64.0 / round - 1.0).abs() < 1e-9);
    assert!((number(&service["tokens_per_second_per_chip"]) * 4.0 * round / (8.0 * 65.0) - 1.0).abs() < 1e-9);
}

#[test]
fn the_largest_batch_fits_and_one_more_does_not() {
    let line = format!("serve {MODEL} {REQUESTS} --parallel tp=4");
    let largest = json(&line)["largest_batch"].as_u64().unwrap();
    assert_eq!(json(&format!("{line} --batch {largest}"))["fits"], true);
    assert!(check(&format!("{line} --batch {}", largest + 1)).starts_with("status 1"));
}

#[test]
fn a_slice_for_prefill_stops_the_interruptions_and_adds_a_transfer() {
    let service = json(&format!("serve {MODEL} {REQUESTS} --prefill-cluster tpu-v5e:1"));
    assert_eq!(service["token_seconds"], service["decode"]["step_seconds"]);
    // Keys and values of 256 tokens in 12 layers of width 768, through the one prefilling chip's network link.
    let link =
        &json("list chips")["chips"].as_array().unwrap().iter().find(|it| it["name"] == "tpu-v5e").unwrap().clone();
    let link = &link["chip"]["interconnect"]["network"];
    let expected =
        number(&link["latency_seconds"]) + 2.0 * 2.0 * 256.0 * 12.0 * 768.0 / number(&link["bytes_per_second"]);
    assert!((number(&service["transfer_seconds"]) / expected - 1.0).abs() < 1e-9);
}

#[test]
fn a_limit_lowers_the_batch_and_picks_a_sweeps_best() {
    let free = json(&format!("serve {MODEL} {REQUESTS}"));
    let limit = number(&free["token_seconds"]) / 2.0;
    let limited = json(&format!("serve {MODEL} {REQUESTS} --max-token-time {limit}"));
    assert!(number(&limited["token_seconds"]) <= limit);
    assert!(number(&limited["tokens_per_second_per_chip"]) < number(&free["tokens_per_second_per_chip"]));
    let sweep = format!("sweep {MODEL} --generate 65 --max-token-time 500us --vary prompt=256 batch=4,16,64,4096");
    assert_snapshot!(check(&sweep), @r"
    status 0
        prompt  batch  first token  each token  tokens/s/chip  decoding  largest batch
     1  256     4      628 us       385 us      2635           4         80             dp=4
     2  256     16     628 us       464 us      8757           16        80             BEST; dp=4
     3  256     64     628 us       759 us      21419          64        80             over the limit; dp=4
     4  256     4096   628 us       27.3 ms     38119          4096      80             does not fit; over the limit; dp=4
    ");
}

#[test]
fn what_is_no_service_is_refused() {
    assert!(check("serve mlp.mlir --cluster h100:8").contains("serve applies only to a built-in model"));
    assert!(check(&format!("serve {MODEL} --seq 8")).contains("size a service with --prompt and --generate"));
    assert!(check(&format!("serve {MODEL} --prompt 2000")).contains("positions that this model has learned"));
}

#[test]
fn a_saved_plan_gives_its_model_and_its_cluster() {
    let folder = tempfile::tempdir().unwrap();
    let (file, model) = (folder.path().join("step.plan"), "llama.json --cluster tpu-v5e:2 --memory 1MiB --dtype f32");
    json(&format!("plan {model} --step prefill --seq 4 --parallel tp=2 -o {}", file.display()));
    let requests = "--prompt 8 --generate 4 --batch 2";
    assert_eq!(json(&format!("serve {} {requests}", file.display())), json(&format!("serve {model} {requests}")));
}
