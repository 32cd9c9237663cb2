"""The classes of a MAF's `Variant_Classification`, and the terms of annotators that map to them."""

# From the most severe to the least. The terms are the Sequence Ontology's, as in VEP and SnpEff, then ANNOVAR's.
# A class that ends in an underscore is completed with Del or Ins.
_TERMS_BY_CLASS = {
    "Splice_Site": "splice_acceptor_variant splice_donor_variant transcript_ablation exon_loss_variant splicing",
    "Nonsense_Mutation": "stop_gained stopgain",
    "Frame_Shift_": "frameshift_variant frameshift_deletion frameshift_insertion frameshift_substitution",
    "Nonstop_Mutation": "stop_lost stoploss",
    "Translation_Start_Site": "start_lost initiator_codon_variant startloss",
    "In_Frame_": """inframe_insertion inframe_deletion disruptive_inframe_insertion disruptive_inframe_deletion
        conservative_inframe_insertion conservative_inframe_deletion protein_altering_variant nonframeshift_insertion
        nonframeshift_deletion nonframeshift_substitution""",
    "Missense_Mutation": "missense_variant rare_amino_acid_variant nonsynonymous_snv",
    "Splice_Region": "splice_region_variant splice_donor_5th_base_variant splice_donor_region_variant",
    "Silent": """synonymous_variant stop_retained_variant start_retained_variant incomplete_terminal_codon_variant
        synonymous_snv""",
    "5'UTR": "5_prime_utr_variant 5_prime_utr_premature_start_codon_gain_variant utr5",
    "3'UTR": "3_prime_utr_variant utr3",
    "RNA": """mature_mirna_variant non_coding_transcript_exon_variant non_coding_exon_variant exon_variant
        ncrna_exonic ncrna_splicing""",
    "Intron": "intron_variant intragenic_variant splice_polypyrimidine_tract_variant intronic ncrna_intronic",
    "5'Flank": "upstream_gene_variant upstream",
    "3'Flank": "downstream_gene_variant downstream",
    "IGR": "intergenic_variant intergenic_region regulatory_region_variant tf_binding_site_variant intergenic",
}
CLASSES = tuple(_TERMS_BY_CLASS)
# The index into `CLASSES` of each lower-case term.
SEVERITY_RANKS = {term: rank for rank, terms in enumerate(_TERMS_BY_CLASS.values()) for term in terms.split()}
